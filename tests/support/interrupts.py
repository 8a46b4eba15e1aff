"""Stopping a run at a chosen moment."""


def stop_at(monkeypatch, owner, name, call):
    """Ctrl-C at the given call of a real method. Returns the list of calls made."""
    real, calls = getattr(owner, name), []

    def counted(*arguments):
        calls.append(None)
        if len(calls) == call:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(owner, name, counted)
    return calls
