"""Print a model's speed on the CPU at each of several RAM budgets, as `headrace bench` times it."""

import argparse
from statistics import median

from benchmarks.tiers.low_ram import bench
from headrace.measure.bench import warm
from headrace.measure.tables import figure, table

WORK = "--device", "cpu", "--prompt", "128", "--decode", "32", "--repeats", "3"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--ram", nargs="+", default=["400MiB", "600MiB", "800MiB", "1GiB", "2GiB"])
    args = parser.parse_args()
    results = [bench(args.model, [*WORK, "--ram", ram], {}) for ram in args.ram]
    hits = [f"{100 * rates['ram']:.0f}" if (rates := each["hit_rate"]) else "" for each in results]
    rows = [["Experts found in RAM, %", *hits]]
    for phase in "Prefill", "Decode":
        speeds = (median(warm(each[f"{phase.lower()}_tok_s"])) for each in results)
        rows.append([f"{phase}, tokens/s", *map(figure, speeds)])
    print(table(["`--ram`", *args.ram], rows))


if __name__ == "__main__":
    main()
