"""A model's chat template: messages in, tokens out, with no text lost and none taken for markup."""

import re
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from itertools import chain
from typing import Any

import jinja2

from hpc_rl.errors import BadInput
from hpc_rl.lm.model.reasoning import REASONING_MARKS, split_reasoning
from hpc_rl.lm.model.vocabulary import Vocabulary

# As chat templates take them: `content` is text, and the arguments of a tool call are a dict.
Message = dict[str, Any]
Tools = list[dict[str, Any]]

# Stands for a text, to find out whether and where a template writes it.
MARK = "5f0c1ee7MARK9b2d"
# Finding a frame takes a few hundred renderings, and longer chats come in too many shapes.
_MAX_FRAMED_MESSAGES = 8
_WORD = re.compile(r"\w+")
# What a template that escapes, indents, folds or cuts text would change.
_AWKWARD = "A \"b\" 'c' <d> & \\e {f} é\t\r\n\n  g " * 500


class ChatTemplate:
    """Renders and tokenizes chats. Raises BadInput for one that it can't show in full."""

    def __init__(self, vocabulary: Vocabulary, options: dict[str, Any]) -> None:
        """`options` are the job's `data.chat_template_kwargs`."""
        self.vocabulary = vocabulary
        self.options = options
        self._frame_of = cache(self._find_frame)

    def render(
        self, messages: Sequence[Message], tools: Tools | None = None, **options: Any
    ) -> str:
        """Text for `encode`, in which the control tokens that messages spell are marked as text."""
        return self._apply(self._as_taken(map(self._escaped, messages)), tools, options)

    def render_prompt(
        self, messages: Sequence[Message], tools: Tools | None = None, **options: Any
    ) -> str:
        """As `render`, and makes sure that the text of every message is there."""
        is_plain = all(len(message) == 2 and message["content"] for message in messages)
        if tools or options or not is_plain or len(messages) > _MAX_FRAMED_MESSAGES:
            self._marked(messages, tools, options)
        elif frame := self._frame_of(tuple([message["role"] for message in messages])):
            # The fast way: the texts go into a frame that was rendered once.
            texts = [message["content"] for message in messages]
            if all(map(self._is_copied, texts)):
                return "".join(chain.from_iterable(zip(frame, [*texts, ""], strict=True)))
        text = self.render(messages, tools, **options)
        require_texts(messages, text)
        return text

    def encode(self, text: str) -> list[int]:
        from transformers.utils.chat_template_utils import encode_marked_chat

        tokenizer = self.vocabulary.tokenizer
        if self.has_escapes(text):
            return list(encode_marked_chat(tokenizer, text))
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def has_escapes(self, text: str) -> bool:
        """Whether only `encode` can tokenize it."""
        return any(map(text.__contains__, self._escape_marks))

    @cached_property
    def source(self) -> str:
        """Some models have several, one of them for tools."""
        given = self.options.get("chat_template") or self.vocabulary.tokenizer.chat_template or ""
        return "".join(given.values()) if isinstance(given, dict) else str(given)

    def _is_copied(self, text: str) -> bool:
        """Whether the trials of a frame hold for this text."""
        is_like_those_tried = len(text) <= len(_AWKWARD) and text == text.strip()
        return is_like_those_tried and not self._may_steer.search(text)

    def _find_frame(self, roles: tuple[str, ...]) -> list[str] | None:
        """What stands around the messages, if the template copies each once, in order, as it is."""
        messages = [{"role": role, "content": MARK} for role in roles]
        pieces = re.split(rf"{MARK}(\d+){MARK}", self._marked(messages, None, {}))
        frame, order = pieces[::2], list(map(int, pieces[1::2]))
        if order != list(range(len(roles))):
            return None
        # A template can only look for what it spells itself. Try each such text in each position.
        words = [
            each for each in self._literals if each.strip() and not self._may_steer.search(each)
        ]
        placed = [text for w in words if len(w) < 20 for text in (w, f"{w} a", f"a {w}")]
        for text in ["a", f"a {' '.join(words)} {_AWKWARD}", *placed]:
            tried = [{"role": role, "content": text.strip()} for role in roles]
            if self._tried(self._as_taken(tried)) != text.strip().join(frame):
                return None
        return frame

    @cached_property
    def _literals(self) -> set[str]:
        """The strings in the template's code."""
        try:
            stream = jinja2.Environment().lexer.tokenize(self.source)
            return {token.value for token in stream if token.type == "string"}
        except jinja2.TemplateSyntaxError as error:
            raise BadInput(f"The chat template is not valid Jinja: {error}.") from None

    @cached_property
    def _may_steer(self) -> re.Pattern[str]:
        """Finds what a template might look for in a text, such as /no_think, and control tokens."""
        tags = (each for each in self._literals if re.search(r"[<\[/]\W*\w", each))
        return _any_of([*tags, *self.vocabulary.special.values(), *self._tokens_in(self.source)])

    def _marked(self, messages: Sequence[Message], tools: Tools | None, options: Any) -> str:
        """Renders a mark for each text, since a short one might be there by chance."""
        marks = {n: f"{MARK}{n}{MARK}" for n, each in enumerate(messages) if _text_to_show(each)}
        marked = [each | {"content": marks.get(n, "")} for n, each in enumerate(messages)]
        text = self.render(marked, tools, **options)
        for number, mark in marks.items():
            if mark not in text:
                raise _left_out(number, messages[number])
        return text

    def _apply(self, messages: list[Message], tools: Tools | None, options: Any) -> str:
        options = {"add_generation_prompt": True} | self.options | options
        options |= {"tools": tools} if tools else {}
        try:
            tokenizer = self.vocabulary.tokenizer
            return str(tokenizer.apply_chat_template(messages, **options | {"tokenize": False}))
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadInput(
                f"The chat template refuses these messages: {str(error).rstrip('.')}. "
                "Check their roles, data.system and data.chat_template_kwargs."
            ) from None

    def _as_taken(self, messages: Iterable[Message]) -> list[Message]:
        return list(map(_in_parts, messages) if self._takes_parts else messages)

    @cached_property
    def _takes_parts(self) -> bool:
        """The templates of some models that also take images show only a list of parts."""
        asked = {"role": "user", "content": MARK}
        return MARK not in self._tried([asked]) and MARK in self._tried([_in_parts(asked)])

    def _tried(self, messages: list[Message]) -> str:
        try:
            return self._apply(messages, None, {})
        except BadInput:
            return ""

    def _escaped(self, message: Message) -> Message:
        from transformers.utils.chat_template_utils import mark_control_tokens

        controls = self._in_results if message["role"] == "tool" else self._in_messages
        return dict(mark_control_tokens(message, controls))

    @cached_property
    def _in_results(self) -> re.Pattern[str]:
        """A tool's result may come from anywhere, so no token of the template's counts in it."""
        vocabulary = self.vocabulary
        reasoning = (vocabulary.added[token] for token in vocabulary.reasoning_ids)
        return _any_of([*vocabulary.special.values(), *self._tokens_in(self.source), *reasoning])

    @cached_property
    def _in_messages(self) -> re.Pattern[str]:
        """A prompt can't begin or end a turn, but it may speak of tags such as <think>."""
        chat = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
        controls = {*self.vocabulary.special.values(), *self._tokens_in(self._tried(chat))}
        return _any_of(
            controls.difference(*((style.opener, style.closer) for style in REASONING_MARKS))
        )

    @cached_property
    def _escape_marks(self) -> str:
        from transformers.utils.chat_template_utils import mark_control_tokens

        return str(mark_control_tokens("a", re.compile("a"))).replace("a", "")

    def _tokens_in(self, text: str) -> list[str]:
        return [self.vocabulary.added[token] for token in self.vocabulary.ids_in(text)]


def require_texts(messages: Sequence[Message], rendered: str) -> None:
    """Word by word if need be, since a template may trim or quote a text."""
    for number, message in enumerate(messages):
        text = _text_to_show(message)
        if text not in rendered and not all(word in rendered for word in set(_WORD.findall(text))):
            raise _left_out(number, message)


def _text_to_show(message: Message) -> str:
    """Templates drop earlier reasoning, and some take a reply's text beside a call for that."""
    if message["role"] != "assistant":
        return str(message["content"])
    return "" if message.get("tool_calls") else split_reasoning(message["content"])[1]


def _left_out(number: int, message: Message) -> BadInput:
    return BadInput(
        f"The chat template leaves out text of message {number + 1}, whose role is "
        f'"{message["role"]}". Move that text into a user message, or set data.chat_template to a '
        "template that shows it."
    )


def _in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """The longest first, so that a token wins over one that it contains."""
    return re.compile("|".join(map(re.escape, sorted(set(texts), key=len, reverse=True))) or "(?!)")
