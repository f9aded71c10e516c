"""An operator can see how each engine runs, and can forbid its fallbacks."""

FAULTY = {"engine": "torch", "overlap": "on", "module": "tests.support.faulty_overlap_worker"}


def labels_of(gateway, name):
    return [sample.labels for sample in gateway.samples() if sample.name == name]


def test_status_and_metrics_name_the_path_and_each_fallback(fleet):
    gateway = fleet.start(**FAULTY).gateway

    (worker,) = gateway.status()["workers"]
    cause = worker["engine"]["fallbacks"]["overlap"]
    assert worker["engine"] == {
        "name": "torch",
        "path": "compiled",
        "overlap": False,
        "staging": "host",
        "fallbacks": {"overlap": cause},
    }
    assert 'a "planted" fault' in cause
    assert len(cause) < 500

    ours = {"model_name": "tiny", "engine": worker["id"]}
    how = {"kind": "torch", "path": "compiled", "overlap": "off", "staging": "host"}
    assert labels_of(gateway, "tidegate_engine_info") == [ours | how]
    fallback = {"part": "overlap", "cause": cause}
    assert labels_of(gateway, "tidegate_engine_fallback") == [ours | fallback]


def test_a_worker_that_may_not_fall_back_exits_with_the_cause(fleet):
    worker = fleet.add_worker(**FAULTY, require_fast_paths=True)
    assert worker.popen.wait(120) == 2
    last_line = worker.output().splitlines()[-1]
    assert "--require-fast-paths rules out running steps in turn" in last_line
    assert 'a "planted" fault' in last_line
