"""The marks with which models set their reasoning apart from their answer."""

from typing import NamedTuple


class ReasoningMarks(NamedTuple):
    """One family's marks. The answer follows `closer`, and `filler` may come just before that."""

    opener: str
    closer: str
    filler: str = ""


REASONING_MARKS = (
    ReasoningMarks("<think>", "</think>"),
    # Mistral
    ReasoningMarks("[THINK]", "[/THINK]"),
    # Gemma 4
    ReasoningMarks("<|channel>thought", "<channel|>"),
    # gpt-oss
    ReasoningMarks(
        "<|channel|>analysis<|message|>", "<|channel|>final<|message|>", "<|end|><|start|>assistant"
    ),
    # Muse
    ReasoningMarks(" to=self<|message|>", " to=user<|message|>", "<|eom|><|start|>assistant"),
    # Inkling
    ReasoningMarks("<|content_thinking|>", "<|content_text|>", "<|end_message|><|message_model|>"),
)


def split_reasoning(response: str) -> tuple[str, str]:
    """The reasoning and the answer. There is no answer while the reasoning is open."""
    for opener, closer, filler in REASONING_MARKS:
        reasoning, closed, answer = response.rpartition(closer)
        if opener in answer:
            reasoning, answer = response, ""
        elif not closed:
            continue
        return reasoning.replace(opener, "", 1).removesuffix(filler).strip(), answer.strip()
    return "", response


def answer_start(response: str, opened: ReasoningMarks | None = None) -> int:
    """The index after the mark that closes the reasoning, or 0. The prompt may have `opened` it.

    A later mark, or one that closes nothing, may be text within a tool call.
    """
    for style in REASONING_MARKS:
        reasoning, closed, _ = response.partition(style.closer)
        if closed and (style == opened or style.opener in reasoning):
            return len(reasoning) + len(closed)
    return 0
