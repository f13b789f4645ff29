"""`make test-gpu`: runs the tests marked `gpu`, and lists what they proved. Arguments go to pytest."""

import shutil
import sys
from pathlib import Path

import pytest
import torch

HEADINGS = {"passed": "Proved", "skipped": "Not tried", "failed": "FAILED"}


class Findings:
    """A pytest plugin. A test's name says what it proves."""

    def __init__(self):
        self._outcomes = {}

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            claim = report.nodeid.partition("::test_")[2].replace("_", " ").replace("[", " [")
            reason = f": {report.longrepr[2].removeprefix('Skipped: ')}" if report.skipped else ""
            self._outcomes[claim + reason] = report.outcome

    def __str__(self):
        lines = []
        for outcome, heading in HEADINGS.items():
            claims = [claim for claim, its in self._outcomes.items() if its == outcome]
            lines += [f"\n{heading}: {len(claims)}", *(f"  {claim}" for claim in claims)]
        return "\n".join(lines)


def main(arguments):
    name = f"torch {torch.__version__}"
    if not torch.version.cuda:
        return f"Nothing was proved: {name} is not built for CUDA. Install a CUDA build in {sys.prefix}."
    if not (torch.cuda.is_available() and shutil.which("nvidia-smi")):
        return (
            f"Nothing was proved: {name}, built for CUDA {torch.version.cuda}, has no GPU to use. "
            "Check that nvidia-smi runs and shows that CUDA version or a later one, and CUDA_VISIBLE_DEVICES."
        )
    findings = Findings()
    status = pytest.main([str(Path(__file__).parent), "-m", "gpu", "-rN", *arguments], plugins=[findings])
    gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    print(f"\n{gpus}, {name}, CUDA {torch.version.cuda}\n{findings}")
    print("\nThese tests use one machine. For EFA and the network, run `metaflow multinode probe`.")
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
