"""Formatting numbers, events and untrusted text for people to read."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

# Control characters, those that reverse the direction of writing, and halves of characters.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_BARS = "▁▂▃▄▅▆▇█"
_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))

# The events that `run` and `wait` print as they happen.
LIVE_EVENTS = {
    "resumed": "Resumed from step {step}, with {replay} step(s) to replay from the journal.",
    "preempted": "The trainer got a signal to stop, and is stopping.",
    "journal_cut": "Cut {bytes} torn bytes from the journal's end, after step {step}.",
    "checkpoint_damaged": "Skipped the damaged checkpoint {folder}: {reason}.",
    "trainer_hung": "The trainer hung while {activity}, and is replaced.",
    "filesystem_stalled": "The filesystem stalled for {seconds} s, and the run waited for it.",
    "trainer_suspended": "The trainer's job was suspended for {seconds} s.",
    "replica_lost": "Lost replica {index} ({reason}). Its {tasks} task(s) go to others.",
    "replica_back": "Replica {index} is back.",
    "served_lost": "Lost replica {index} of the served model {model} ({reason}).",
    "served_broken": "Replica {index} of the served model {model} failed:\n{error}",
    "replica_broken": "Replica {index} failed:\n{error}",
    "weights_missed": "Replica {index} missed an update, and catches up. {reason}",
    "broadcast_avoided": (
        "WARNING: {failures} broadcasts in a row failed, so weights go through the disk until "
        "step {until}."
    ),
    "logprob_gap_high": "WARNING: {reason}",
    "update_skipped": "WARNING: Step {step} skipped an update. {reason}",
    "changes_accepted": "After step {step}, the run uses changed inputs: {files}.",
    "settings_changed": "After step {step}: {changes}.",
    "scaled": "{reason}",
    "larger_trainer_asked": "A job of {size} or more nodes is queued, to take over the training.",
    "larger_trainer_dropped": "A larger trainer is no longer worth a restart.",
    "rollout_failed": "Attempt {attempt} at {task} failed:\n{error}",
}
_EVENTS = LIVE_EVENTS | {
    "started": "The trainer started as job {job} on {host}, with {ranks} rank(s).",
    "stopping": "The trainer stops: {reason}.",
    "served_joined": "Replica {index} of the served model {model} joined, as job {job} on {host}.",
    "replica_joined": "Replica {index} joined, as job {job} on {host}.",
    "node_avoided": "New jobs avoid {nodes} for a while. {reason}",
    "replica_left": "Replica {index} left.",
    "weights_replaced": "Other weights were loaded as those of step {step}.",
    "checkpoint": "Saved a checkpoint of step {step}.",
    "completed": "Completed at step {step}.",
}


def printable(text: object) -> str:
    """A model's or a user's text is escaped, so it can't control the terminal or mislead."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def one_line(text: object) -> str:
    return printable(text).replace("\n", "\\n")


def number(value: object) -> str:
    if not isinstance(value, float):
        return "-" if value is None else str(value)
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def describe_evaluation(line: Mapping[str, Any]) -> str:
    """A line of eval.jsonl."""
    score = f"reward {number(line.get('reward'))} over {line.get('count')}"
    return f"eval at step {line.get('step')}: {score}{failed_suffix(line)}"


def failed_suffix(line: Mapping[str, Any]) -> str:
    """The number of failed rollouts, to show after an evaluation's score."""
    return f" ({line['failed']} failed)" if line.get("failed") else ""


def duration(seconds: float) -> str:
    """In its two largest units, as in 2h 5m."""
    parts: list[str] = []
    rest = max(0, round(seconds))
    for unit, size in _UNITS:
        count, rest = divmod(rest, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return " ".join(filter(None, parts[:2])) or "0s"


def describe_event(event: Mapping[str, Any]) -> str:
    """Empty for an event that is only of use to programs."""
    return _EVENTS.get(str(event.get("event")), "").format_map(defaultdict(str, event))


def shortened(value: object, most: int) -> str:
    """The answer is mostly at the end, so the middle goes."""
    text, half = str(value), most // 2
    if len(text) <= most:
        return text
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters are left out]\n{text[-half:]}"


def sparkline(values: Iterable[float], low: float, high: float) -> str:
    return "".join(_BARS[round((each - low) / (high - low or 1) * 7)] for each in values)


def summary_line(text: str) -> str:
    """The text's first and last lines, since the last line of a traceback says most."""
    lines = text.strip().splitlines()
    return " ".join(lines[:1] + lines[1:][-1:])
