"""The exception that carries the partial report of an interrupted evaluation."""

from caabench.analysis.report import Report


class Interrupted(KeyboardInterrupt):
    """Raised on Ctrl-C during an evaluation. `report` holds the partial results, if any."""

    def __init__(self, report: Report | None = None) -> None:
        super().__init__()
        self.report = report
