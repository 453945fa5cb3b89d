"""How a worker is to run. Imports no torch."""

from dataclasses import dataclass, field

from prefixq.store.answers import AnswerLimits
from prefixq_engine.settings import EngineSettings
from prefixq_worker.inference.checkpoint_store import CheckpointSettings


@dataclass(frozen=True)
class WorkerSettings:
    engine: EngineSettings
    checkpoints: CheckpointSettings | None
    lease_seconds: float
    stall_seconds: float
    json_logs: bool = False
    answers: AnswerLimits = field(default_factory=AnswerLimits)
