"""A request's `weight_version`: one set of weights serves all of it, or it fails."""

from dataclasses import dataclass

from tidegate.runtime.errors import ApiError


@dataclass(slots=True)
class VersionDemand:
    version: str
    # A label may be used again, so the request also keeps to the weights that had this one when a
    # worker accepted it. Before then, this gateway may not have heard of the last commit.
    generation: int | None = None

    def is_met_by(self, generation: int, version: str) -> bool:
        return version == self.version and self.generation in (None, generation)

    def error(self, fleets_version: str) -> ApiError:
        problem = f"the fleet serves {fleets_version!r}, not {self.version!r}"
        if fleets_version == self.version:
            problem = f"other weights took the label {self.version!r} while the request was running"
        return ApiError(409, f"weight_version: {problem}", "weight_version", "wrong_weight_version")
