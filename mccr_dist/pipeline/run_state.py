"""Starting a run or taking one up again: its settings are fixed and its input files pinned when it first starts."""

from dataclasses import dataclass
from typing import Any

from mccr_dist.config import Job, build_job
from mccr_dist.config.effects import changed_keys, under
from mccr_dist.config.loading import flatten
from mccr_dist.config.stored import ADDED, CHANGED_DEFAULTS
from mccr_dist.errors import InputError
from mccr_dist.pipeline.stage import PREPARE, STAGES, TRAIN, Stage
from mccr_dist.store import Location, SourceFile, forgotten, list_inputs
from mccr_dist.store.formats import read_manifest, write_manifest
from mccr_dist.store.inputs import as_it_is
from mccr_dist.store.jobs import store_job, stored_job, written_settings
from mccr_dist.store.publishing import last_pointer
from mccr_dist.store.runs import RunFolder, now

# Settings that say where and how a run executes, or whether it is published. They may differ between attempts.
OPERATIONAL = (
    *("output", "workers", "engine", "address", "device", "run_id", "force"),
    *("checkpoints", "checks", "retention", "storage", "monitoring"),
    *("train.threads", "train.max_restarts", "train.memory_gb"),
)


@dataclass(frozen=True)
class Inputs:
    """The input files of a run, by the setting that names them."""

    files: dict[str, list[SourceFile]]

    @classmethod
    def listed(cls, job: Job) -> "Inputs":
        uris, output = job.uris(), output_of(job)
        if "input" not in uris:
            raise InputError("No input is set. Pass --input FILE, or put `input:` in the job file.")
        files = {}
        for key in ("input", "split.validation", *uris.keys() & {"input.events.uri"}):
            found = list_inputs(Location.of(uris[key], job.storage)) if key in uris else []
            own = (f"{output}/runs/", f"{output}/latest.json", f"{output}/{forgotten.FILE}")
            files[key] = [file for file in found if not file.location.uri.startswith(own)]
            if found and not files[key]:
                raise InputError(f"{uris[key]} holds nothing but this job's own output. Give the ratings as {key}.")
        return cls(files)

    @classmethod
    def pinned(cls, run: RunFolder, record: dict[str, Any]) -> "Inputs":
        return cls(
            {
                key: [SourceFile(Location(one["uri"], run.output.settings), one["size"], one["stamp"]) for one in files]
                for key, files in record["inputs"].items()
            }
        )

    def require_unchanged(self, run: RunFolder, must_exist: bool) -> None:
        for file in (file for files in self.files.values() for file in files):
            exists = file.location.exists()
            if (exists and as_it_is(file.location) != file) or (must_exist and not exists):
                raise InputError(
                    f"{file.location} has {'changed' if exists else 'gone'} since run {run.id} started. "
                    "Put it back as it was, or start a new run with another --run-id."
                )


def output_of(job: Job) -> Location:
    if not job.output:
        raise InputError("No output is set. Pass --output DIR, or put `output:` in the job file.")
    output = Location.of(job.output, job.storage)
    if not (output.is_local or output.is_s3):
        raise InputError(f"The output {output} cannot be replaced atomically. Use a local folder or s3://BUCKET/KEY.")
    return output


def awaits_publishing(run: RunFolder) -> bool:
    """Whether the run may yet be published: it is not now, and no run that started later is."""
    pointer = last_pointer(run.output)
    return not pointer or (pointer["run"] != run.id and pointer["started"] <= (run.record() or {}).get("started", ""))


def resolved(job: Job, run_id: str) -> Job:
    """The job with its run id, and with paths that mean the same from any working folder."""
    uris = {"input.uri" if key == "input" else key: uri for key, uri in job.uris().items()}
    absolute = {key: Location.of(uri).uri for key, uri in uris.items()}
    return build_job(job.model_dump(mode="json"), absolute, {"run_id": run_id})


def create(run: RunFolder, job: Job, inputs: Inputs, refreshes: str | None) -> None:
    store_job(run, job)
    pins = {
        key: [{"uri": file.location.uri, "size": file.size, "stamp": file.stamp} for file in files]
        for key, files in inputs.files.items()
    }
    write_manifest(run / "run.json", {"run": run.id, "started": now(), "inputs": pins, "refreshes": refreshes})


def require_same_settings(run: RunFolder, job: Job, whole: bool) -> None:
    """Refuse changed settings: any, for the `whole` job; else those of the stages that have begun."""
    begun = [stage for stage in STAGES if stage.is_done(run)] + [TRAIN] * bool((run / "checkpoints").children())
    newer = _added_since(run)
    changed = [
        change
        for key, change in changed_keys(stored_job(run), job).items()
        if not under(key, (*OPERATIONAL, *newer)) and (whole or _stage_of(key) in begun)
    ]
    if changed:
        raise InputError(
            f"Run {run.id} was started with other settings: {'; '.join(changed[:5])}. Restore them or use another "
            "--run-id; `mccr refresh` makes other lists from the published model."
        )


def as_begun(run: RunFolder, job: Job) -> Job:
    """The job with the defaults that the run began under, where an upgrade has changed them since."""
    written, now = flatten(written_settings(run)), flatten(job.model_dump(mode="json"))
    changes = [change for newer, changed in CHANGED_DEFAULTS.items() if newer not in written for change in changed]
    kept = {key: old for key, old, new in changes if (written.get(key), now.get(key)) == (old, new)}
    return build_job(job.model_dump(mode="json"), kept) if kept else job


def _added_since(run: RunFolder) -> set[str]:
    """A setting that an upgrade has added between attempts is no change. An empty map is never written."""
    written = flatten(written_settings(run))
    return {key for key in ADDED.keys() - written.keys() if ADDED[key] != {} or "split.before" not in written}


def gather_metrics(job: Job, run: RunFolder) -> dict[str, Any]:
    """What the finished stages measured."""
    metrics: dict[str, Any] = {"run": run.id, "preset": job.preset, "split": job.split.kind, "seed": job.seed}
    metrics["seconds"] = {}
    for stage in STAGES:
        if stage.manifest and (found := read_manifest(run / stage.manifest)):
            metrics["seconds"][stage.name] = found.pop("seconds")
            metrics |= stage.metrics(found)
    return metrics


def review_refresh(job: Job, source: RunFolder) -> list[str]:
    """Refuse settings that the source's weights do not fit, and return warnings for those that a refresh ignores."""
    changed = changed_keys(stored_job(source), job)
    if key := job.split_change(stored_job(source)) or next((key for key in changed if key.startswith("model.")), None):
        raise InputError(f"A refresh keeps the published run's {key}. Leave it unset, or train with `mccr run`.")
    newer = ADDED.keys() - flatten(written_settings(source)).keys()
    unused = [key for key in changed if under(key, ("loss", "train")) and not under(key, (*OPERATIONAL, *newer))]
    return [f"no effect, since a refresh does not train: {', '.join(unused)}"] if unused else []


def _stage_of(key: str) -> Stage:
    return next((stage for stage in STAGES if under(key, stage.settings)), PREPARE)
