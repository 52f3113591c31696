"""Renders results/claims.md from the findings that each step wrote to results/claims/."""

from csv import DictReader
from itertools import groupby
from operator import itemgetter
from pathlib import Path

PAGE_HEADER = """# Every difference in the study

Written by `make study`. [Findings](README.md) has the claims, the sizes and the rules for verdicts.
"""


def read_findings(claims_directory: Path) -> list[dict[str, str]]:
    paths = sorted(claims_directory.glob("*.csv"))
    return [finding for path in paths for finding in DictReader(path.read_text().splitlines())]


def format_difference(finding: dict[str, str]) -> str:
    """Return the value of `finding` with its interval, as in "+1.5 [-0.2, +3.1]"."""
    decimals = 2 if finding["comparison"].endswith("nats") else 1
    value, low, high = (f"{float(finding[key]):+.{decimals}f}" for key in ("value", "low", "high"))
    return f"{value} [{low}, {high}]"


def render_claims_page(claims_directory: Path) -> str:
    findings = sorted(read_findings(claims_directory), key=itemgetter("claim", "comparison"))
    lines = [PAGE_HEADER]
    for claim_number, claim_findings in groupby(findings, itemgetter("claim")):
        lines += [
            f"## Claim {claim_number}",
            "",
            "| Difference | Model | Rows | Value | Verdict |",
            "|---|---|--:|--:|---|",
        ]
        for finding in claim_findings:
            lines.append(
                f"| {finding['comparison']} | {finding['model']} | {finding['rows']} "
                f"| {format_difference(finding)} | {finding['verdict']} |"
            )
        lines.append("")
    return "\n".join(lines)
