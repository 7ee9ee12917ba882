"""Call the function of `dry_run` that the parent names, and send back its result."""

from homeserve.process.channel import answer_once


def call(function: str, *arguments: object) -> object:
    from homeserve.llama.probes import dry_run  # late, so that a hung import dies with the parent

    return getattr(dry_run, function)(*arguments)


answer_once(call)
