from types import SimpleNamespace

from labkit.memory import resident


def test_malloc_is_trimmed_only_once_the_process_has_grown(monkeypatch):
    trims, memory = [], SimpleNamespace(rss=1000)
    monkeypatch.setattr(resident, "_malloc_trim", lambda: trims.append)
    monkeypatch.setattr(resident.psutil.Process, "memory_info", lambda self: memory)
    tidy = resident.tidier(100)
    for memory.rss, expected in ((1080, 1), (1100, 2), (1010, 2)):
        tidy()
        assert len(trims) == expected
