//! The twelve faults, and what each should lead to.

use super::network::{Net, Site, Site::*};

pub struct Fault {
    pub name: &'static str,
    pub(super) damage: Damage,
    /// Where the primary is afterwards.
    pub(super) primary: Site,
    pub(super) by_hand: bool,
    /// Where ZooKeeper's leader and the relay's are beforehand, chosen so that the fault hits them if it can.
    pub(super) leaders: (Site, Site),
}

pub(super) enum Damage {
    /// Packets between these sites vanish.
    Cut(Net, &'static [(Site, Site)]),
    /// These sites fall silent, with all that runs there.
    Lost(&'static [Site]),
}

use Damage::{Cut, Lost};
use Net::{Application, Replication};

const fn goes_on(name: &'static str, damage: Damage, primary: Site, leaders: (Site, Site)) -> Fault {
    Fault { name, damage, primary, by_hand: false, leaders }
}

const fn stops(name: &'static str, damage: Damage, primary: Site, leaders: (Site, Site)) -> Fault {
    Fault { name, damage, primary, by_hand: true, leaders }
}

#[rustfmt::skip]
pub static FAULTS: [Fault; 12] = [
    goes_on("Application network between sites 1 and 2", Cut(Application, &[(One, Two)]), One, (Two, Two)),
    goes_on("Replication network between sites 1 and 2", Cut(Replication, &[(One, Two)]), One, (Two, Two)),
    goes_on("Site 2 cut from the replication network", Cut(Replication, &[(Two, One), (Two, Remote)]), One, (Two, Two)),
    goes_on("Site 1 cut from the replication network", Cut(Replication, &[(One, Two), (One, Remote)]), Two, (One, One)),
    goes_on("Remote site cut from the replication network", Cut(Replication, &[(Remote, One), (Remote, Two)]), One, (One, Remote)),
    stops("All replication links between sites", Cut(Replication, &[(One, Two), (One, Remote), (Two, Remote)]), One, (Two, One)),
    goes_on("Site 1 lost", Lost(&[One]), Two, (One, One)),
    goes_on("Site 2 lost", Lost(&[Two]), One, (Two, Two)),
    goes_on("Remote site lost", Lost(&[Remote]), One, (One, Remote)),
    stops("Sites 1 and 2 lost", Lost(&[One, Two]), Remote, (One, One)),
    stops("Site 1 and the remote lost", Lost(&[One, Remote]), Two, (One, One)),
    stops("Site 2 and the remote lost", Lost(&[Two, Remote]), One, (Two, Two)),
];

impl Fault {
    pub(super) fn spares(&self, site: Site) -> bool {
        !matches!(self.damage, Lost(sites) if sites.contains(&site))
    }

    /// Whether the services of this site can reach the primary afterwards.
    pub(super) fn leaves_working(&self, site: Site) -> bool {
        let parted = matches!(self.damage, Cut(Application, links) if links.contains(&(self.primary, site)));
        self.spares(site) && !parted
    }

    pub(super) fn may_lose_commits(&self) -> bool {
        self.primary == Remote
    }
}
