"""Describes an answer as slots with markers between them, so that a format is data and needs no reader of its own.

In `<call>NAME<key>KEY</key>VALUE</call>`, the slots are NAME, KEY and VALUE. Each slot lists the markers that can
end it, and the slot that each marker leads to.
"""

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

# In a marker, this stands for a call's id or number.
ANY_ID = "\0"
_ID = re.compile(r"[\w-]*")


class Holds(Enum):
    # The answer has not begun, or a call has just ended. Text here is content.
    NOTHING = auto()
    REASONING = auto()
    CONTENT = auto()
    NAME = auto()
    # This is a call's name or an argument's key for the second time, as in a closing tag.
    REPEAT = auto()
    # These are all of a call's arguments, as one JSON object.
    ARGUMENTS = auto()
    KEY = auto()
    VALUE = auto()


class Step(NamedTuple):
    slot: "Slot"
    # The marker ends with this white space, which is no part of the slot.
    padding: str
    # The marker is so plain that prose could contain it.
    weak: bool


@dataclass(eq=False)
class _Node:
    children: "dict[str, _Node]" = field(default_factory=dict)
    step: Step | None = None


@dataclass(eq=False)
class Slot:
    holds: Holds
    # The template writes strings here, or other JSON values, or both. Then only a tool's schema tells them apart.
    strings: bool = False
    others: bool = False
    markers: "dict[str, Slot]" = field(default_factory=dict)
    _trie: _Node = field(default_factory=_Node)
    _starts: str = ""

    def add(self, marker: str, following: "Slot") -> None:
        """Models vary a format's white space, so it is ignored within a marker."""
        if self.markers.setdefault(marker, following) is not following or not (bare := "".join(marker.split())):
            return
        step = Step(
            following, marker[len(marker.rstrip()) :], weak=not re.search(r"<\S*[^\s<]>|\[\S+\]|<\w+[ =]", marker)
        )
        lead = marker[: len(marker) - len(marker.lstrip())]
        # A value's own white space is kept, so the marker's must be matched exactly.
        for spelling in {bare, lead + bare} if self.holds is Holds.VALUE else {bare}:
            node = self._trie
            for character in spelling:
                node = node.children.setdefault(character, _Node())
            node.step = node.step or step
        self._starts = "".join(self._trie.children)

    def next_start(self, text: str, others: tuple[str, ...]) -> int:
        """Returns the first position at which a marker, or one of these other texts, could start."""
        found = _any_of(self._starts, others).search(text)
        return found.start() if found else len(text)

    def match(self, text: str) -> tuple[Step | None, int, bool]:
        """Returns the longest marker at the text's start, its end, and whether more text could give a longer one."""
        node, step, position, end, begun = self._trie, None, 0, 0, False
        while node.children:
            if position == len(text):
                return step, end, True
            character = text[position]
            if begun and character.isspace():
                position += 1
                continue
            if character != ANY_ID and character in node.children:
                node, position = node.children[character], position + 1
            elif ANY_ID in node.children and (run := _ID.match(text, position)) and run[0]:
                node, position = node.children[ANY_ID], run.end()
            else:
                break
            begun = not character.isspace()
            if node.step:
                step, end = node.step, position
        return step, end, False


@lru_cache(1024)
def _any_of(characters: str, others: tuple[str, ...]) -> re.Pattern[str]:
    starts = characters + "".join(other[0] for other in others)
    return re.compile(f"[{re.escape(starts)}]" if starts else "(?!)")


@dataclass(eq=False)
class Layout:
    start: Slot = field(default_factory=lambda: Slot(Holds.NOTHING))
    reasoning: Slot = field(default_factory=lambda: Slot(Holds.REASONING))
    content: Slot = field(default_factory=lambda: Slot(Holds.CONTENT))
    name: Slot = field(default_factory=lambda: Slot(Holds.NAME))
    # A prompt that ends in one of these has opened the reasoning.
    reasoning_openers: tuple[str, ...] = ()
    # For each way in which a prompt can end, this is what the model writes before its content if it does not reason.
    content_leads: dict[str, str] = field(default_factory=dict)
    # Strings within lists and objects are written between two of these, without escapes.
    quote: str = ""
    # These are the tokenizer's special tokens that occur in markers.
    special_tokens: tuple[str, ...] = ()

    @property
    def reasoning_closer(self) -> str:
        return next((marker for marker, slot in self.reasoning.markers.items() if slot is self.content), "")

    def opens_reasoning(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.reasoning_openers)

    def lead_to_content(self, prompt: str) -> str:
        """Returns the text that takes the model from the end of this prompt straight to its content."""
        if self.opens_reasoning(prompt):
            return self.reasoning_closer
        return next((lead for end, lead in self.content_leads.items() if prompt.endswith(end)), "")
