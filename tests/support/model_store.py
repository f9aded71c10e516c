"""The store's scripts in memory, with a clock that the test moves."""

import itertools

from readiness.changes import Snapshot
from readiness.records import Intent
from readiness.rules import Renewal, keeps_the_fleet_ready

_revisions = itertools.count()


class ModelStore:
    def __init__(self, now):
        self.now = now
        self.intent, self.revision = Intent(), ""
        self.reports, self.leases = {}, {}
        self.ready_until = self.recovering_until = 0
        self.preparation = None

    def read(self):
        leases = {id: end for id, end in self.leases.items() if end > self.now}
        ready_until = self.ready_until if self.ready_until > self.now else 0
        reports = {id: self.reports[id] for id in leases}
        return Snapshot(
            self.intent,
            reports,
            self.now,
            leases,
            self.revision,
            ready_until,
            self.recovering_until,
            self.preparation,
        )

    def write(self, write):
        current = write.revision == self.revision
        if write.preparation:
            if current:
                self.preparation, self.revision = write.preparation, str(next(_revisions))
            return current
        if write.intent:
            if current:
                self.intent, self.revision = write.intent, str(next(_revisions))
                self.ready_until = self.ready_until if write.keeps_ready_key else 0
                self.recovering_until = write.recovering_until or self.recovering_until
            return current
        own = [Renewal(write.report, write.may_join)] if write.report else []
        if not current and not own:
            return False
        for renewal in own or write.renewals:
            report = renewal.report
            member = self.leases.get(report.id, 0) > self.now
            if not member and not (renewal.may_join and report.epoch == self.intent.epoch):
                return False
            before = self.reports.get(report.id)
            if not member or before != report:
                self.reports[report.id], self.revision = report, str(next(_revisions))
                stops = member and before.state == "serving" and not keeps_the_fleet_ready(report)
                if stops and not (own and current):
                    self.ready_until = 0
            self.leases[report.id] = write.lease_until
        if current and write.ready_until is not None:
            self.ready_until = write.ready_until
        return current
