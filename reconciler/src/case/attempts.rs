//! What a worker does to the active compensation.

use evenkeel_ops::clipped;
use evenkeel_store::Error;

use super::Case;
use crate::{CompensationStatus as C, DiscrepancyStatus as D, Happened};

impl Case {
    /// From here on it may have taken effect.
    pub(crate) fn begin(&mut self) {
        self.update(|it| {
            (it.status, it.attempts, it.unconfirmed, it.error) = (C::Running, it.attempts + 1, true, None)
        });
    }

    pub(crate) fn succeed(&mut self) {
        self.update(|it| (it.unconfirmed, it.error) = (true, None));
        self.end(C::Done, Happened::Done, None, None);
    }

    /// The worker has seen that no attempt so far has taken effect. So it can be held or rejected again.
    pub(crate) fn rule_out_effect(&mut self) {
        self.update(|it| (it.status, it.unconfirmed) = (C::Approved, false));
    }

    /// Records a failure. An attempt that met an outage is given back.
    pub(crate) fn stumble(&mut self, error: &Error, attempts: i64) {
        self.update(|it| (it.attempts, it.error) = (it.attempts + attempts, Some(clipped(error))));
    }

    pub(crate) fn park(&mut self) {
        let error = self.active().and_then(|it| it.error.clone());
        self.end(C::Failed, Happened::Parked, None, error.as_deref());
    }

    pub(crate) fn abandon(&mut self, why: &str) {
        self.end(C::Obsolete, Happened::Voided, None, Some(why));
    }

    pub(crate) fn write_off(&mut self) {
        let reason = self.active().and_then(|it| it.note.clone());
        self.end(C::Done, Happened::Done, None, None);
        self.ignore(None, reason.as_deref());
    }

    /// Closes the discrepancy although its sides will never agree, as after the refund of a double charge.
    pub(crate) fn settle(&mut self) {
        self.discrepancy.status = D::Resolved;
        self.log(Happened::Resolved, None, Some("settled by the compensation"));
    }
}
