"""`homeserve setup --prove`: load-test the config's limits on the worst case, and save only the result."""

from homeserve.config import paths
from homeserve.config.load import LoadedConfig
from homeserve.config.write import draft_config
from homeserve.hardware import read_machine
from homeserve.install.installed import check_installed
from homeserve.kinds.survey import plan_models
from homeserve.models.progress import Progress
from homeserve.setup.decisions import check_can_save
from homeserve.tuning.capacity import BoxCapacity, check_running_daemon, fetch_models
from homeserve.tuning.objective import ReplayOptions
from homeserve.tuning.progress import OnProgress
from homeserve.tuning.result import WorstCase
from homeserve.tuning.run import Tuning
from homeserve.values.errors import HomeserveError


class ConfigProof:
    """Load-tests a config's limits. Call `run`, then `save`. Any step may raise HomeserveError."""

    def __init__(self, loaded: LoadedConfig, progress: Progress) -> None:
        """Check that the limits can fit, then download the models. Blocks."""
        if loaded.path is None:
            raise HomeserveError(
                f"There is no {paths.user_config_path()} to prove. `homeserve setup` writes one."
            )
        self._path, self._settings = loaded.path, loaded.settings
        check_can_save(self._path, self._settings)
        machine = read_machine()
        if problem := check_installed(self._settings.device, machine).problem:
            raise HomeserveError(problem)
        self._caveat = check_running_daemon(loaded)
        if not (combined := plan_models(self._settings, machine, quick=True)).fits:
            raise HomeserveError(" ".join(filter(None, (str(combined.refusal()), self._caveat))))
        fetch_models(self._settings, progress)
        self._box = BoxCapacity.read(self._settings, machine)
        self._run: WorstCase

    async def run(self, on_progress: OnProgress | None = None) -> None:
        tuning = Tuning(self._box, ReplayOptions(levels=(1,)), on_progress)
        await tuning.prove(self._box.limits_of(self._settings), step_down=False)
        self._run = tuning.result.worst_cases[-1]

    def save(self) -> list[str]:
        """Save the passed test as `proof` and return lines to print. If it failed, remove `proof` and raise.

        An inconclusive run also raises, but leaves the config alone.
        """
        run, withdrawn = self._run, ""
        if run.proof:
            backup = draft_config(self._path, {"proof": run.proof}).save()
            kept = [f"The previous file is kept as {backup}."] if backup else []
            return [f"Proven: {run.limits}. {run.reason}", f"The proof is in {self._path}.", *kept]
        if run.outcome == "inconclusive":
            raise HomeserveError(f"Nothing was proven or saved. {run.reason} Try again.")
        if self._settings.proof:
            draft_config(self._path, {"proof": None}).save()
            withdrawn = " The earlier proof is withdrawn."
        raise HomeserveError(
            f"{run.limits} failed the worst case. {run.reason}{withdrawn} Lower `limits.pool` and try again, "
            "or let `homeserve setup` find limits that hold."
        )
