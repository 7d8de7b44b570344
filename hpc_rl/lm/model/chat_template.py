"""Rendering a chat with a model's template, so that no text is lost or taken for markup."""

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
# A frame is the fixed text that a template puts around the messages of given roles. Finding one
# takes a few hundred renderings, and longer chats come in too many shapes.
_MAX_FRAMED_MESSAGES = 8
_WORD = re.compile(r"\w+")
# A text that a template would change if it escapes, indents, folds or cuts text.
_TRICKY_TEXT = "A \"b\" 'c' <d> & \\e {f} é\t\r\n\n  g " * 500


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
        return self._apply(self._in_template_form(map(self._escaped, messages)), tools, options)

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
            if all(map(self._fits_frame, texts)):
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
        """Whether the text has escaped control tokens, so that only `encode` can tokenize it."""
        return any(map(text.__contains__, self._escape_marks))

    @cached_property
    def source(self) -> str:
        """The template's code. Some models have several templates, which are joined here."""
        given = self.options.get("chat_template") or self.vocabulary.tokenizer.chat_template or ""
        return "".join(given.values()) if isinstance(given, dict) else str(given)

    def _fits_frame(self, text: str) -> bool:
        """Whether this text is like those that a frame was tested with."""
        is_like_those_tried = len(text) <= len(_TRICKY_TEXT) and text == text.strip()
        return is_like_those_tried and not self._special_text.search(text)

    def _find_frame(self, roles: tuple[str, ...]) -> list[str] | None:
        """The text around the messages, if the template copies each once, in order, unchanged."""
        messages = [{"role": role, "content": MARK} for role in roles]
        pieces = re.split(rf"{MARK}(\d+){MARK}", self._marked(messages, None, {}))
        frame, order = pieces[::2], list(map(int, pieces[1::2]))
        if order != list(range(len(roles))):
            return None
        # A template can only look for what it spells itself. Try each such text in each position.
        words = [
            each for each in self._literals if each.strip() and not self._special_text.search(each)
        ]
        placed = [text for w in words if len(w) < 20 for text in (w, f"{w} a", f"a {w}")]
        for text in ["a", f"a {' '.join(words)} {_TRICKY_TEXT}", *placed]:
            tried = [{"role": role, "content": text.strip()} for role in roles]
            if self._render_or_empty(self._in_template_form(tried)) != text.strip().join(frame):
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
    def _special_text(self) -> re.Pattern[str]:
        """Finds what a template might look for in a text, such as /no_think, and control tokens."""
        tags = (each for each in self._literals if re.search(r"[<\[/]\W*\w", each))
        return _any_of([*tags, *self.vocabulary.special.values(), *self._tokens_in(self.source)])

    def _marked(self, messages: Sequence[Message], tools: Tools | None, options: Any) -> str:
        """Render a mark in place of each text, since a short text might appear by chance."""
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

    def _in_template_form(self, messages: Iterable[Message]) -> list[Message]:
        return list(map(_in_parts, messages) if self._takes_parts else messages)

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether content must be a list of parts, as for some models that also take images."""
        asked = {"role": "user", "content": MARK}
        return MARK not in self._render_or_empty([asked]) and MARK in self._render_or_empty(
            [_in_parts(asked)]
        )

    def _render_or_empty(self, messages: list[Message]) -> str:
        try:
            return self._apply(messages, None, {})
        except BadInput:
            return ""

    def _escaped(self, message: Message) -> Message:
        from transformers.utils.chat_template_utils import mark_control_tokens

        controls = (
            self._controls_in_results if message["role"] == "tool" else self._controls_in_messages
        )
        return dict(mark_control_tokens(message, controls))

    @cached_property
    def _controls_in_results(self) -> re.Pattern[str]:
        """The tokens to escape in a tool's result: all the template's, since it is untrusted."""
        vocabulary = self.vocabulary
        reasoning = (vocabulary.added[token] for token in vocabulary.reasoning_ids)
        return _any_of([*vocabulary.special.values(), *self._tokens_in(self.source), *reasoning])

    @cached_property
    def _controls_in_messages(self) -> re.Pattern[str]:
        """The tokens to escape in other messages: those that delimit turns, but not <think>."""
        chat = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
        controls = {
            *self.vocabulary.special.values(),
            *self._tokens_in(self._render_or_empty(chat)),
        }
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
    """Raise BadInput if a message is missing. A template may trim or quote, so words suffice."""
    for number, message in enumerate(messages):
        text = _text_to_show(message)
        if text not in rendered and not all(word in rendered for word in set(_WORD.findall(text))):
            raise _left_out(number, message)


def _text_to_show(message: Message) -> str:
    """What must be rendered. Templates drop old reasoning, and some drop text beside a call."""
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
    """A pattern for any of the texts, longest first, so a token beats one that it contains."""
    return re.compile("|".join(map(re.escape, sorted(set(texts), key=len, reverse=True))) or "(?!)")
