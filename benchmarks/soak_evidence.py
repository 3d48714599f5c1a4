"""Shows that a soak really exercised each feature that its flags ask for."""

import argparse
from collections import Counter
from collections.abc import Mapping

ENGINE_PEAKS = ("waiting", "used_slots", "cache_host_bytes", "cache_disk_bytes")


class Evidence:
    """What `/status` has shown: the totals of all of the server's lives, and the peaks."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._latest: dict = {}  # of a server that has loaded
        self._earlier: Counter[str] = Counter()  # the totals of those that have ended
        self._peaks: Counter[str] = Counter()
        self._pid = 0

    def note(self, pid: int, status: dict) -> None:
        if status["health"] == "loading":
            return
        if self._latest and pid != self._pid:
            self._earlier = self._totals()
        self._pid, self._latest = pid, status
        self._peaks |= Counter({name: status["engine"][name] for name in ENGINE_PEAKS})

    def problems(self, counts: Mapping[str, int]) -> list[str]:
        rows = self._rows(counts)
        return [f"It never exercised: {name}." for name, n, asked in rows if asked and not n]

    def report(self, counts: Mapping[str, int]) -> str:
        lines = [f"model: {self._latest['model']}; its last placement:"]
        for stage in self._latest["placement"]["stages"]:
            devices, layers = "+".join([stage["device"], *stage["followers"]]), stage["layers"]
            lines.append(
                f"  layers {layers['start']}:{layers['stop'] - 1} on {stage['node']}/{devices}, "
                f"with {stage['hot_experts']} hot and {stage['cold_experts']} cold experts"
            )
        lines.append("exercised, with * for what had to be:")
        lines += [
            f"{n:>12,} {'*' if asked else ' '} {name}" for name, n, asked in self._rows(counts)
        ]
        return "\n".join(lines)

    def _totals(self) -> Counter[str]:
        counts = self._latest["engine"] | self._latest["experts"]
        return self._earlier + Counter({k: n for k, n in counts.items() if isinstance(n, int)})

    def _rows(self, counts: Mapping[str, int]) -> list[tuple[str, int, bool]]:
        """Each feature, how often it was seen, and whether this run must see it."""
        args, total, peak = self._args, self._totals(), self._peaks
        stages = self._latest["placement"]["stages"]
        hybrids = [stage for stage in stages if stage["cold_experts"]]
        overlaps = args.workers > 0 or [stage["device"] for stage in stages] != ["cpu"]
        drafts = args.backend != "reference" or bool(args.draft)
        assisted = any(stage["cpu_assists"] for stage in hybrids)
        ranks = "--tensor-parallel" in " ".join([*args.flags, *args.worker_flags])
        return [
            ("tokens sampled", total["sampled_tokens"], True),
            ("tokens prefilled", total["prefilled_tokens"], True),
            ("decode steps", total["decode_steps"], True),
            ("decode steps launched ahead", total["steps_ahead"], overlaps),
            ("decode steps during a prefill", total["steps_beside_prompts"], overlaps),
            ("sequences at once, at most", peak["used_slots"], False),
            ("sequences waiting, at most", peak["waiting"], False),
            ("preemptions", total["preemptions"], False),
            ("tokens from the prefix cache", total["cached_tokens"], True),
            ("bytes of that cache in RAM, at most", peak["cache_host_bytes"], True),
            ("bytes of it on disk, at most", peak["cache_disk_bytes"], True),
            ("drafts verified", total["drafted_tokens"], drafts),
            ("drafts accepted", total["accepted_tokens"], drafts),
            ("runs of the model drafter", total["proposals"], bool(args.draft)),
            ("experts found on the GPU", total["hits"], bool(hybrids)),
            ("experts missed", total["misses"], bool(hybrids)),
            ("misses that the CPU computed", total["on_cpu"], assisted),
            ("misses read from the file", total["from_disk"], bool(hybrids and args.host_ram)),
            ("stages of several ranks", sum(bool(stage["followers"]) for stage in stages), ranks),
            *((name, counts.get(name, 0), asked) for name, asked in self._wanted().items()),
            *((name, n, False) for name, n in sorted(counts.items()) if name not in self._wanted()),
        ]

    def _wanted(self) -> dict[str, bool]:
        """What the clients count, and whether this run must see it."""
        args = self._args
        return {
            "probes": True,
            "turns": args.clients > 0,
            "new salts": args.clients > 0,
            "agents' turns": args.agents > 0,
            "agents' cached tokens": args.agents > 0,
            "re-plans without a worker": args.replan and args.faults > 0,
        }
