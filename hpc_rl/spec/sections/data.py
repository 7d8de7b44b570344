"""The `data` section of a language job."""

from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta
from msgspec.structs import replace

from hpc_rl.spec.sections.base import DataSource, LocalPath, Positive, Section

Part = Literal["train", "eval"]

_INHERITED = ("config", "prompt_key", "answer_key", "system", "template")


class SourceSettings(Section, kw_only=True, frozen=True):
    """One of several data sets. A key that it leaves out has the value of the `data` section."""

    path: DataSource | list[DataSource]
    weight: Annotated[float, Meta(gt=0)] | None = None
    split: str | None = None
    config: str | None = None
    prompt_key: str | None = None
    answer_key: str | None = None
    system: str | None = None
    template: str | None = None


# A list is one data set in several parts, and a mapping is several data sets.
Sources = (
    DataSource | list[DataSource] | dict[str, DataSource | list[DataSource] | SourceSettings] | None
)


class DataSet(NamedTuple):
    """One data set, with all the settings that apply to it."""

    paths: list[str]
    split: str
    weight: float | None
    # The `data` section, as it applies to this set.
    settings: "DataSettings"


class DataSettings(Section, kw_only=True, frozen=True):
    """Where the prompts come from, and how a row becomes a prompt."""

    train: Sources = None
    eval: Sources = None
    # These three are for a data set on the hub, or a folder laid out like one.
    config: str | None = None
    train_split: str = "train"
    eval_split: str = "test"
    prompt_key: str = "prompt"
    answer_key: str = "answer"
    system: str | None = None
    template: str | None = None
    chat: bool = True
    chat_template: LocalPath | None = None
    chat_template_kwargs: dict[str, Any] = {}
    last_assistant_message: Literal["error", "continue", "drop"] = "error"
    max_prompt_tokens: Positive | None = None
    overlong: Literal["error", "skip"] = "error"
    curriculum: bool = False

    @property
    def continues_last_reply(self) -> bool:
        """Whether the last reply is a prefill, by our key or by transformers' own."""
        by_template = self.chat_template_kwargs.get("continue_final_message")
        return self.last_assistant_message == "continue" or bool(by_template)

    def sets(self, part: Part) -> dict[str, DataSet]:
        """The data sets by name. If there is only one, given as paths, its name is empty."""
        given = self.train if part == "train" else self.eval
        split = self.train_split if part == "train" else self.eval_split
        sets = {}
        for name, each in ({"": given} if isinstance(given, str | list) else given or {}).items():
            source = each if isinstance(each, SourceSettings) else SourceSettings(path=each)
            paths = [source.path] if isinstance(source.path, str) else source.path
            own = {key: value for key in _INHERITED if (value := getattr(source, key)) is not None}
            settings = replace(self, **own)
            sets[name] = DataSet(paths, source.split or split, source.weight, settings)
        return sets
