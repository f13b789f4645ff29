import prove_gpus
import pytest


@pytest.mark.parametrize(("cuda", "cause"), [(None, "is not built for CUDA"), ("13.0", "has no GPU to use")])
def test_a_machine_without_cuda_fails_and_is_told_why(monkeypatch, cuda, cause):
    monkeypatch.setattr("torch.version.cuda", cuda)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert cause in prove_gpus.main([])


def test_only_what_passed_to_its_end_counts_as_proved():
    findings = prove_gpus.Findings()
    for name, when, outcome in [
        ("it_works[1 GPU]", "call", "passed"),
        ("it_works[2 GPUs]", "setup", "skipped"),
        ("it_works[2 GPUs]", "teardown", "passed"),
        ("it_leaks", "call", "passed"),
        ("it_leaks", "teardown", "failed"),
    ]:
        place, reason = ("a.py", 1, name), ("a.py", 1, "Skipped: needs 2")
        findings.pytest_runtest_logreport(
            pytest.TestReport(f"a.py::test_{name}", place, {}, outcome, reason, when)
        )
    assert str(findings).strip().split("\n\n") == [
        "Proved: 1\n  it works [1 GPU]",
        "Not tried: 1\n  it works [2 GPUs]: needs 2",
        "FAILED: 1\n  it leaks",
    ]
