"""What a fleet keeps in Redis: one intent, a report per worker, a preparation and a history.

Times are Redis's, in milliseconds. Two releases share these records during an upgrade, so a
record may gain a field with a default, but never a new value for an existing `Literal`.
"""

from readiness.records.adapters import AdapterAttempt as AdapterAttempt
from readiness.records.adapters import AdapterId as AdapterId
from readiness.records.adapters import AdapterLoad as AdapterLoad
from readiness.records.adapters import AdapterReport as AdapterReport
from readiness.records.base import FormatError as FormatError
from readiness.records.base import as_json as as_json
from readiness.records.intent import FORMAT as FORMAT
from readiness.records.intent import Group as Group
from readiness.records.intent import Intent as Intent
from readiness.records.intent import MemoryState as MemoryState
from readiness.records.intent import Model as Model
from readiness.records.intent import PauseHold as PauseHold
from readiness.records.intent import PauseMode as PauseMode
from readiness.records.intent import Sleep as Sleep
from readiness.records.intent import TransferProtocol as TransferProtocol
from readiness.records.intent import parse_intent as parse_intent
from readiness.records.parts import Announced as Announced
from readiness.records.parts import Broadcast as Broadcast
from readiness.records.parts import BucketPart as BucketPart
from readiness.records.parts import CheckpointPart as CheckpointPart
from readiness.records.parts import ForeignPart as ForeignPart
from readiness.records.parts import ListedPart as ListedPart
from readiness.records.parts import Part as Part
from readiness.records.parts import PassthroughPart as PassthroughPart
from readiness.records.parts import SharedMemoryPart as SharedMemoryPart
from readiness.records.parts import parse_part as parse_part
from readiness.records.parts import without_list as without_list
from readiness.records.report import HOLDS_TOWER as HOLDS_TOWER
from readiness.records.report import SAVES as SAVES
from readiness.records.report import Joined as Joined
from readiness.records.report import MemoryReport as MemoryReport
from readiness.records.report import Report as Report
from readiness.records.report import Role as Role
from readiness.records.report import UpdateProgress as UpdateProgress
from readiness.records.report import WorkerState as WorkerState
from readiness.records.report import parse_report as parse_report
from readiness.records.updates import BOOT_WEIGHTS as BOOT_WEIGHTS
from readiness.records.updates import Outcome as Outcome
from readiness.records.updates import PastUpdate as PastUpdate
from readiness.records.updates import Preparation as Preparation
from readiness.records.updates import Rival as Rival
from readiness.records.updates import Tower as Tower
from readiness.records.updates import Update as Update
from readiness.records.updates import WeightsId as WeightsId
from readiness.records.updates import parse_past_update as parse_past_update
from readiness.records.updates import parse_preparation as parse_preparation
