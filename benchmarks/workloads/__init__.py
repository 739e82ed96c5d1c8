"""Every workload, in the order of the table. To add one, write a module like `wide.py` and list it here."""

from benchmarks.contract import Workload
from benchmarks.workloads import clicks, footprint, planning, records, tiny, tokens, wide

WORKLOADS: dict[str, Workload] = {
    workload.name: workload
    for workload in (
        records.RECORDS,
        records.SHUFFLED,
        clicks.CLICKS,
        wide.WIDE,
        tiny.TINY,
        tokens.TOKENS,
        footprint.FOOTPRINT,
        planning.PLANNING,
        planning.VARYING,
    )
}
