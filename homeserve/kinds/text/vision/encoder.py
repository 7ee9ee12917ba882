"""Load a projector, then answer `LayOut` and `Encode` until the daemon hangs up."""

import os

from homeserve.kinds.text.vision.protocol import Encode, LayOut, LoadEncoder
from homeserve.process.channel import Loaded, answer_questions
from homeserve.values.pictures import Block


class Encoder:
    greeting: object = Loaded([], [])

    def __init__(self, load: LoadEncoder) -> None:
        # Imported late, so that a hung import dies with the parent.
        from homeserve.llama.native.projector import Projector

        for file in (load.model, load.projector):
            file.verify()
        self._projector = Projector(load.projector.path, load.model.path, load.vision, load.threads)
        self._rows_file, self._row_bytes = load.rows_file, load.vision.row_bytes

    def answer(self, question: LayOut | Encode) -> object:
        if isinstance(question, LayOut):
            return self._projector.lay_out(question.size)
        blocks = (piece for piece in question.layout if isinstance(piece, Block))
        for block, rows in zip(blocks, self._projector.encode(question.pixels, question.layout), strict=True):
            os.pwrite(self._rows_file, rows, (question.first_row + block.start) * self._row_bytes)
        return True


if __name__ == "__main__":
    answer_questions(Encoder)
