"""Time to suggest, over replayed dialogues: python -m benchmarks.latency MODEL DATA [DIALOGUES]

offrl answers over HTTP on loopback. transformers is called in this process, turn about with it, on the same prompt.
"""

import sys
import time
from collections import defaultdict
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer

from benchmarks.speed.stock import load
from offrl.core.config.data import Reading
from offrl.data.formats.names import Reader
from offrl.data.reading import read_corpus
from offrl.models.hardware import tune_process
from offrl.models.metadata import ModelMetadata
from offrl.models.tokens.prompt_format import Renderer
from tests.support.server import metric, served

if __name__ == "__main__":
    model, data, count = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]) if sys.argv[3:] else 16
    tune_process(threads := torch.get_num_threads(), kernels=1024)  # transformers keeps oneDNN's own default
    stock, renderer = (
        load(model, "fp32"),
        Renderer(AutoTokenizer.from_pretrained(model), ModelMetadata.read(model).prompt_format, 1024),
    )
    times, same = defaultdict(list), []

    def timed(name, work, *arguments, **options):
        time.sleep(0.03)  # the other process's threads stop spinning
        began = time.perf_counter()
        result = work(*arguments, **options)
        times[name].append(1000 * (time.perf_counter() - began))
        return result

    with served(model, "--facts", "keep", OMP_NUM_THREADS=str(threads)) as client:
        stock.generate(torch.tensor([[0] * 50]))
        for _, dialogue in islice(read_corpus(data, Reader(Reading())), count):
            for turn in dialogue.agent_turns:
                messages = [message.as_dict() for message in dialogue.messages[:turn]]
                ids = torch.tensor([renderer.prompt(renderer.contexts(dialogue.messages)[turn])])
                theirs = timed("transformers, one", stock.generate, ids, attention_mask=torch.ones_like(ids))
                for k in (3, 1):  # under different names, so that neither warms the cache for the other
                    ask = {"messages": messages, "k": k, "conversation": f"{dialogue.id}-{k}"}
                    ours = timed(f"offrl, {k}", client.post, "/suggest", json=ask).json()["suggestions"]
                words = dialogue.messages[turn].content.split()
                for typed in (" ".join(words[:1]), " ".join(words[:3])[:-1]):
                    ask = {"messages": messages, "typed": typed, "conversation": f"{dialogue.id}-3"}
                    timed("offrl, a completion", client.post, "/complete", json=ask).raise_for_status()
                same.append(ours[0]["text"] == renderer.decode(theirs[0, ids.shape[1] :].tolist()).strip())
        print(
            f"{len(same)} turns; the same first reply on {sum(same)}; {metric(client, 'offrl_passes_total'):.0f} passes"
        )
    for name, values in times.items():
        median, high = np.percentile(values, [50, 95])
        print(
            f"{name}: median {median:.0f} ms, p95 {high:.0f} ms, {np.median(times['transformers, one']) / median:.2f}×"
        )
