"""What `results.json` must hold for a report or a comparison to be made of it. Earlier formats hold less."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from vla_rl.errors import UserError
from vla_rl.sim.progress import Failure

_Count = Annotated[int, Field(ge=0, lt=2**63)]
_Share = Annotated[float, Field(ge=0, le=1)]
_FolderName = Annotated[str, Field(pattern=r"^(\.|[A-Za-z0-9_-]+)$")]


class _Part(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _Totals(_Part):
    successes: _Count
    episodes: _Count
    success_rate: _Share
    interval: Annotated[list[_Share], Field(min_length=2, max_length=2)]


class _Files(_Part):
    checkpoint: dict[str, str]
    env: dict[str, str]


class RecordedSettings(_Part):
    suite: str
    policy: dict[str, Any]
    env: dict[str, Any] = {}
    files: _Files = _Files(checkpoint={}, env={})


class _Variant(_Part):
    suite: str
    task: _Count
    kind: str
    level: _Count | None


class _Example(_Variant):
    file: str
    name: str
    instruction: str


class _Row(_Part):
    title: str
    kinds: dict[str, _Totals]
    total: _Totals


class _Benchmark(_Part):
    kinds: list[str]
    prompts: str
    variants: _Count
    all_variants: _Count
    unavailable: dict[str, _Count]
    sampled_from: _Count | None
    sample_seed: _Count | None
    table: Annotated[list[_Row], Field(min_length=1)]
    examples: list[_Example]


class _Suite(_Totals):
    suite: str
    folder: _FolderName
    picture: str
    settings: RecordedSettings
    robot: dict[str, Any] = {}
    benchmark: _Benchmark | None = None


class _Task(_Totals):
    suite: str
    task: _Count
    name: str
    instruction: str
    max_steps: _Count
    variant: _Variant | None = None


class _Record(_Part):
    suite: str
    task: _Count
    init_state: _Count
    seed: _Count
    reset_index: _Count
    success: bool
    start_position: Annotated[list[float], Field(min_length=2, max_length=2)] = []
    failure: Failure = "never_touched"  # may be absent, but not null


class _Video(_Part):
    file: str
    instruction: str


class _Results(_Totals):
    checkpoint: str
    protocol: str
    versions: dict[str, str]
    filmed: _Count
    suites: Annotated[list[_Suite], Field(min_length=1)]
    tasks: list[_Task]
    records: list[_Record]
    faults: list[_Record]
    videos: list[_Video]
    given: dict[str, Any] = {}
    trained_on_perturbations: list[dict[str, Any]] = []

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        suites = {suite.suite for suite in self.suites}
        tasks = {(task.suite, task.task) for task in self.tasks if task.suite in suites}
        if len(tasks) < len(self.tasks) or any((record.suite, record.task) not in tasks for record in self.records):
            raise ValueError("its suites, tasks and records do not belong together")
        successes = sum(record.success for record in self.records)
        if (self.successes, self.episodes) != (successes, len(self.records)):
            raise ValueError("its totals are not those of its records")
        return self


def check_results(content: dict[str, Any], path: Path) -> None:
    try:
        _Results.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        cause = f"{key}: {problem['msg']}" if key else problem["msg"].removeprefix("Value error, ")
        raise UserError(f"{path} is damaged or edited ({cause}).") from None
