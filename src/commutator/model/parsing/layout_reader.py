"""Reads an answer in the format that a Layout describes."""

import re

from commutator.model.parsing.layout import Holds, Layout, Slot, Step
from commutator.model.parsing.output import Output
from commutator.model.parsing.reader import Emit, Reader, Steps
from commutator.model.parsing.schemas import ArgumentWriter
from commutator.model.parsing.values import json_value, python_value

_IN_NAME = re.compile(r"[\w.:/-]*")
_IN_KEY = re.compile(r"[^\n]*")
_MAX_NAME = 256


class LayoutReader:
    def __init__(self, layout: Layout, reader: Reader, output: Output, hidden: tuple[str, ...]) -> None:
        self._hidden = hidden
        self._layout = layout
        self._reader = reader
        self._output = output
        self._key = ""
        # This is set within a call whose arguments come one by one.
        self._arguments: ArgumentWriter | None = None
        self._in_reasoning = False

    def read(self, *, starts_reasoning: bool) -> Steps[None]:
        layout, reader = self._layout, self._reader
        step: Step | None = Step(layout.reasoning if starts_reasoning else layout.start, "", weak=True)
        while step:
            if step.slot.holds in (Holds.NOTHING, Holds.NAME, Holds.CONTENT):
                self._end_call()
            if step.padding and step.slot.holds is Holds.VALUE:
                yield from reader.take(step.padding)
            step = yield from self._slot(step)

    def _slot(self, entered: Step) -> Steps[Step | None]:
        """Reads one slot and the marker that ends it. Returns None at the end of the answer."""
        slot, reader, output = entered.slot, self._reader, self._output
        match slot.holds:
            case Holds.NOTHING:
                space = yield from reader.space()
                if step := (yield from self._marker(slot)):
                    return step
                reader.recording = [space]
                unmarked = slot.markers.get("")
                return Step(unmarked, "", weak=True) if unmarked else self._back_to_text()
            case Holds.REASONING | Holds.CONTENT:
                self._in_reasoning = slot.holds is Holds.REASONING
                if reader.recording is not None:
                    output.marker()
                reader.recording = None
                return (yield from self._until(slot, output.reasoning if self._in_reasoning else output.content))
            case Holds.NAME:
                name, step = yield from self._word(slot, _IN_NAME)
                if not (step and name and output.tools) or (entered.weak and name not in output.tools):
                    return self._back_to_text()
                output.call(name)
                self._in_reasoning, self._arguments = (
                    False,
                    ArgumentWriter(output.tools.get(name, {}), output.arguments),
                )
                return step
            case Holds.KEY:
                self._key, step = yield from self._word(slot, _IN_KEY)
            case Holds.REPEAT:
                _, step = yield from self._word(slot, _IN_KEY)
            case Holds.ARGUMENTS:
                self._arguments = reader.recording = None
                yield from reader.space()
                yield from json_value(reader, output.arguments)
                yield from reader.space()
                step = yield from self._marker(slot)
            case Holds.VALUE:
                step = yield from self._value(slot)
        if step is None:
            # The call was cut short or is malformed. Its arguments are left open, so that no client runs it as it is.
            self._arguments = None
        return step or self._back_to_text()

    def _value(self, slot: Slot) -> Steps[Step | None]:
        reader, arguments, quote = self._reader, self._arguments, self._layout.quote
        if arguments is None:
            return None
        reader.recording = None
        if quote and not slot.strings:
            # A list holds the same commas that separate arguments.
            arguments.key(self._key)
            yield from python_value(reader, self._output.arguments, quote)
            yield from reader.space()
            return (yield from self._marker(slot))
        arguments.start(self._key, is_string=slot.strings if slot.strings != slot.others else None)
        if step := (yield from self._until(slot, arguments.write)):
            arguments.finish()
        return step

    def _end_call(self) -> None:
        if self._arguments:
            self._arguments.close()
            self._arguments = None

    def _back_to_text(self) -> Step:
        """What turned out to be no call is shown as text, so that nothing is lost."""
        text, self._reader.recording = "".join(self._reader.recording or ()), None
        for special in self._hidden:
            text = text.replace(special, "")
        (self._output.reasoning if self._in_reasoning else self._output.content)(text)
        return Step(self._layout.reasoning if self._in_reasoning else self._layout.content, "", weak=True)

    def _marker(self, slot: Slot) -> Steps[Step | None]:
        """Takes the marker that comes next, if one does."""
        reader = self._reader
        while (found := slot.match(reader.text))[2] and not reader.ended:
            yield
        step, end, unfinished = found
        if step:
            if reader.recording is None or step.slot.holds is Holds.NAME:
                reader.recording = []
            reader.advance(end)
        elif unfinished and slot.holds not in (Holds.NOTHING, Holds.REASONING, Holds.CONTENT):
            reader.text = ""
        return step

    def _until(self, slot: Slot, emit: Emit) -> Steps[Step | None]:
        reader = self._reader
        hidden = () if slot.holds is Holds.VALUE else self._hidden
        while (yield from reader.peek()):
            if before := reader.advance(slot.next_start(reader.text, hidden)):
                emit(before)
            elif step := (yield from self._marker(slot)):
                return step
            elif not (yield from reader.take(*hidden)):
                emit(reader.advance())
        return None

    def _word(self, slot: Slot, allowed: re.Pattern[str]) -> Steps[tuple[str, Step | None]]:
        reader, word = self._reader, ""
        yield from reader.space()
        while len(word) <= _MAX_NAME and (character := (yield from reader.peek())):
            if word and (step := (yield from self._marker(slot))):
                return word.strip(), step
            if character.isspace() and word:
                space = yield from reader.space()
                if (unmarked := slot.markers.get(space)) and slot.holds is Holds.NAME:
                    return word, Step(unmarked, "", weak=True)
                word += space
            elif allowed.fullmatch(character) and (allowed is _IN_KEY or word == word.strip()):
                word += reader.advance()
            else:
                break
        return word, None
