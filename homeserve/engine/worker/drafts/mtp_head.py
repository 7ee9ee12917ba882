"""Draft with the multi-token prediction head that lies in a Qwen model's own file."""

from homeserve.engine.native.context import Context
from homeserve.engine.worker.drafts.hidden_rows import HiddenRows
from homeserve.engine.worker.drafts.windowed import WindowedDrafter
from homeserve.values.geometry import Geometry


class MtpHead(WindowedDrafter):
    """One more layer, which reads the hidden rows that the model makes its logits from."""

    name = "MTP head"

    def __init__(self, context: Context, model: Context, geometry: Geometry) -> None:
        model.keep_hidden_rows(outputs_only=False)
        self.hidden = HiddenRows([model.hidden_rows], model.width, geometry)
        # Asked for those of outputs only, llama.cpp would give the head's first rows, whichever they are.
        context.keep_hidden_rows(outputs_only=False)
        super().__init__(context, geometry)
