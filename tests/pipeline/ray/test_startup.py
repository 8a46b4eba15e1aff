import subprocess
import sys

import psutil

SCRIPT = """
import atexit, os, signal, subprocess, time
from offrl.pipeline.ray.startup import embedded

with embedded(1, 0):
    import ray

    @ray.remote
    class Stuck:
        def pid(self):
            atexit.register(time.sleep, 300)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            return os.getpid()

    actor = Stuck.remote()
    stuck = ray.get(actor.pid.remote())
    del actor
    time.sleep(2)
    own = subprocess.Popen(["sleep", "300"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(stuck, own.pid)
"""


def test_a_worker_that_hangs_as_it_exits_ends_with_ray_and_the_callers_own_child_does_not():
    printed = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True).stdout
    stuck, own = map(int, printed.split()[-2:])
    alive = psutil.wait_procs([psutil.Process(pid) for pid in (stuck, own) if psutil.pid_exists(pid)], 2)[1]
    left = [process.pid for process in alive if process.status() != psutil.STATUS_ZOMBIE]
    for process in alive:
        process.kill()
    assert left == [own]
