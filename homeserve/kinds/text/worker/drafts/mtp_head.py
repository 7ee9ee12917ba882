"""Draft with the multi-token prediction head that lies in a Qwen model's own file."""

from homeserve.kinds.text.worker.drafts.hidden_rows import HiddenRows
from homeserve.kinds.text.worker.drafts.windowed import WindowedDrafter
from homeserve.llama.native.context import Context
from homeserve.values.engine import EngineParams


class MtpHead(WindowedDrafter):
    """One more layer, which reads the hidden rows that the model makes its logits from."""

    name = "MTP head"

    def __init__(self, context: Context, model: Context, params: EngineParams) -> None:
        model.keep_hidden_rows(outputs_only=False)
        self.hidden = HiddenRows([model.hidden_rows], model.width, params)
        # Asked for those of outputs only, llama.cpp would give the head's first rows, whichever they are.
        context.keep_hidden_rows(outputs_only=False)
        super().__init__(context, params)
