"""`homeserve lend`: offer this box's GPU or CPU to a homeserve on another box."""

import asyncio
import contextlib
import logging
import signal
import socket
from typing import Annotated

import typer

from homeserve.cli.options import Flags, takes
from homeserve.config.addresses import LEND_PORT, is_loopback
from homeserve.daemon.logs import logging_to_stderr
from homeserve.hardware import read_machine
from homeserve.hardware.build import require_engine
from homeserve.hardware.device import choose_device
from homeserve.llama.lending import Offer
from homeserve.llama.lending import lend as serve_offer
from homeserve.values.engine import Placement
from homeserve.values.errors import NoGpuError, UsageError

log = logging.getLogger(__name__)
app = typer.Typer()


@app.command()
@takes("config", "threads")
@logging_to_stderr()
def lend(
    flags: Flags,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any.")] = LEND_PORT,
) -> None:
    """Lend this box's GPU, else its CPU, to a homeserve that lists it in `gpu.remote`.

    That adds memory, not speed. There is no password and no encryption: reach it through an SSH tunnel.
    """
    require_engine()
    settings, machine = flags.load().settings, read_machine()
    choice = choose_device(settings.device, machine)
    try:
        address = socket.gethostbyname(host)
    except (OSError, UnicodeError):
        raise UsageError(f"--host is {host!r}: expected an IPv4 address of this box.") from None
    if not is_loopback(address):
        log.warning(
            "Listening on %s, beyond this box, with no authentication: anyone who reaches the port can read "
            "what is computed here and run code as you. Use an SSH tunnel or a private VPN address.",
            address,
        )
    placement = Placement(gpu=choice.gpu, cards=choice.names)
    try:
        asyncio.run(
            _until_stopped(Offer(address, port, placement, settings.threads or machine.cpu.cores or 1))
        )
    except NoGpuError as error:
        raise NoGpuError(choice.problem or str(error)) from None


async def _until_stopped(offer: Offer) -> None:
    lending = asyncio.create_task(serve_offer(offer))
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, lending.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await lending
