//! The state that the stand-ins share, as files in one folder.
//!
//! | Name | What |
//! |---|---|
//! | `cards` | `gpulease-sim 1 SEED`, then each card's size in MiB |
//! | `settings` | `key=value` lines that change the cards or inject faults; `docs/simulation.md` lists them |
//! | `processes/PID` | What one process holds. It counts while it is locked, so the kernel returns a dead process's memory |

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;

/// Names the world's folder.
pub const DIR_VARIABLE: &str = "GPULEASE_SIM_DIR";
/// How many MIG instances a card can have.
pub(crate) const SLOTS: usize = 7;

const MIB: u64 = 1 << 20;

/// One host's simulated cards.
#[derive(Debug, Clone)]
pub struct World {
    dir: PathBuf,
    seed: u64,
    sizes: Vec<u64>,
}

/// A card, with the settings applied. Sizes are in bytes.
#[derive(Debug, Clone)]
pub struct Card {
    pub index: usize,
    pub uuid: [u8; 16],
    pub model: String,
    pub total: u64,
    pub reserved: u64,
    /// What each CUDA context takes.
    pub context: u64,
    pub bus: u32,
    pub compute_mode: u32,
    pub lost: bool,
    /// For a MIG instance: its card's index, and its slot there.
    pub part_of: Option<(usize, usize)>,
    pub mig: bool,
}

/// Which of NVML's process lists a process is in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Compute,
    Graphics,
    Both,
    Mps,
}

const KINDS: [(Kind, &str); 4] =
    [(Kind::Compute, "compute"), (Kind::Graphics, "graphics"), (Kind::Both, "both"), (Kind::Mps, "mps")];

/// What a live process holds on one card.
#[derive(Debug, Clone, Copy)]
pub struct Holding {
    pub pid: u32,
    pub kind: Kind,
    pub bytes: u64,
}

#[derive(Debug, Default)]
pub struct Settings(BTreeMap<String, String>);

impl Settings {
    pub fn get<T: FromStr>(&self, key: &str) -> Option<T> {
        self.0.get(key)?.parse().ok()
    }

    /// A setting with commas.
    pub fn list<T: FromStr>(&self, index: usize, key: &str) -> Vec<T> {
        self.of_card::<String>(index, key)
            .unwrap_or_default()
            .split(',')
            .filter_map(|item| item.trim().parse().ok())
            .collect()
    }

    pub fn of_card<T: FromStr>(&self, index: usize, key: &str) -> Option<T> {
        self.get(&format!("card{index}.{key}")).or_else(|| self.get(key))
    }
}

impl World {
    /// Opens the world in `dir`, making it first if there is none. Any user may allocate in it.
    pub fn create(dir: &Path, sizes_mib: &[u64], seed: u64) -> io::Result<World> {
        if !dir.exists() {
            let draft = dir.with_extension(format!("new-{}", std::process::id()));
            fs::create_dir(&draft)?;
            fs::create_dir(draft.join("processes"))?;
            let sizes: String = sizes_mib.iter().map(|size| format!("{size}\n")).collect();
            fs::write(draft.join("cards"), format!("gpulease-sim 1 {seed}\n{sizes}"))?;
            for (name, mode) in [("processes", 0o777), ("cards", 0o644), (".", 0o755)] {
                fs::set_permissions(draft.join(name), Permissions::from_mode(mode))?;
            }
            // Losing a race to another maker is as good as winning it.
            if fs::rename(&draft, dir).is_err() {
                fs::remove_dir_all(&draft)?;
            }
        }
        World::open(dir)
    }

    pub fn open(dir: &Path) -> io::Result<World> {
        let text = fs::read_to_string(dir.join("cards"))?;
        let numbers =
            text.strip_prefix("gpulease-sim 1 ").map(|rest| rest.split_whitespace().map(str::parse).collect());
        match numbers {
            Some(Ok::<Vec<u64>, _>(numbers)) if !numbers.is_empty() => {
                Ok(World { dir: dir.to_owned(), seed: numbers[0], sizes: numbers[1..].to_vec() })
            }
            _ => Err(io::Error::other("its `cards` file is damaged")),
        }
    }

    pub fn from_env() -> Option<World> {
        World::open(Path::new(&std::env::var_os(DIR_VARIABLE)?)).ok()
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn settings(&self) -> Settings {
        let text = fs::read_to_string(self.dir.join("settings")).unwrap_or_default();
        let pairs = text.trim_start_matches('\u{feff}').lines().filter_map(|line| line.split_once('='));
        Settings(pairs.map(|(key, value)| (key.trim().to_owned(), value.trim().to_owned())).collect())
    }

    /// Changes a setting, or removes it if `value` is empty. It takes effect at each process's next call.
    pub fn set(&self, key: &str, value: &str) -> io::Result<()> {
        let Settings(mut settings) = self.settings();
        settings.insert(key.to_owned(), value.to_owned());
        let lines =
            settings.iter().filter(|(_, value)| !value.is_empty()).map(|(key, value)| format!("{key}={value}\n"));
        let draft = self.dir.join("settings.new");
        fs::write(&draft, lines.collect::<String>())?;
        fs::rename(draft, self.dir.join("settings"))
    }

    /// The cards, then their MIG instances.
    pub fn cards(&self, settings: &Settings) -> Vec<Card> {
        let card = |(index, &mib): (usize, &u64)| {
            let mixed = ((u128::from(self.seed) << 8) + index as u128 + 1)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
            let size = if mib < 1024 { format!("{mib}MB") } else { format!("{}GB", (mib + 512) / 1024) };
            Card {
                index,
                uuid: mixed.to_be_bytes(),
                model: settings.of_card(index, "model").unwrap_or_else(|| format!("Simulated {size}")),
                total: mib * MIB,
                reserved: settings.of_card(index, "reserved").unwrap_or((mib / 32).min(450)) * MIB,
                context: settings.of_card(index, "context").unwrap_or((mib / 32).min(300)) * MIB,
                bus: settings.of_card(index, "bus").unwrap_or(index as u32 + 1),
                compute_mode: settings.of_card(index, "mode").unwrap_or(0),
                lost: settings.of_card(index, "lost") == Some(1),
                part_of: None,
                mig: settings.of_card(index, "mig") == Some(1) || !settings.list::<u64>(index, "instances").is_empty(),
            }
        };
        let cards: Vec<Card> = self.sizes.iter().enumerate().map(card).collect();
        let instances = cards.iter().flat_map(|whole| {
            let sizes = settings
                .list::<u64>(whole.index, "instances")
                .into_iter()
                .take(SLOTS)
                .enumerate()
                .filter(|(_, mib)| *mib > 0);
            sizes.map(|(slot, mib)| {
                let part = card((self.sizes.len() + whole.index * SLOTS + slot, &mib));
                Card {
                    model: format!("{} MIG {}gb", whole.model, mib / 1024),
                    reserved: 0,
                    lost: whole.lost,
                    part_of: Some((whole.index, slot)),
                    mig: false,
                    ..part
                }
            })
        });
        cards.iter().cloned().chain(instances).collect()
    }

    /// The processes that hold memory on a card, by PID.
    pub fn holdings(&self, card: usize) -> Vec<Holding> {
        let entries = fs::read_dir(self.dir.join("processes")).into_iter().flatten().flatten();
        let mut holdings: Vec<Holding> = entries.filter_map(|entry| read_holding(&entry.path(), card)).collect();
        holdings.sort_by_key(|holding| holding.pid);
        holdings
    }

    pub fn free(&self, card: &Card) -> u64 {
        let used: u64 = self.holdings(card.index).iter().map(|holding| holding.bytes).sum();
        card.total.saturating_sub(card.reserved + used)
    }

    /// Enters the calling process, with the [`Kind`] that `GPULEASE_SIM_KIND` names. As with the real driver, a forked
    /// child keeps its parent's memory in use until it exits or runs another program.
    pub fn join(&self) -> io::Result<Share> {
        let wanted = std::env::var("GPULEASE_SIM_KIND").unwrap_or_default();
        let kind = KINDS.iter().position(|(_, name)| *name == wanted).unwrap_or(0) as u64;
        let unique = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let name = format!("{}-{}-{unique}", std::process::id(), pid_namespace());
        let draft = self.dir.join(format!("processes/new-{name}"));
        let file = File::create_new(&draft)?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        file.lock()?;
        file.write_all_at(&kind.to_le_bytes(), 0)?;
        fs::rename(draft, self.dir.join("processes").join(name))?;
        Ok(Share { world: self.clone(), file, held: vec![0; self.sizes.len() * (1 + SLOTS)] })
    }
}

fn pid_namespace() -> u64 {
    fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino())
}

/// The driver lists a container's processes by their PIDs on the host, as the kernel's table of locks does.
fn locker(file: &File) -> Option<u32> {
    let (inode, locks) = (format!(":{}", file.metadata().ok()?.ino()), fs::read_to_string("/proc/locks").ok()?);
    locks.lines().find_map(|lock| match lock.split_whitespace().collect::<Vec<_>>()[..] {
        [_, "FLOCK", _, "WRITE", pid, place, ..] if place.ends_with(&inode) => pid.parse().ok(),
        _ => None,
    })
}

/// A process's file is its kind, then its bytes on each card, as 64-bit numbers.
fn read_holding(path: &Path, card: usize) -> Option<Holding> {
    let mut name = path.file_name()?.to_str()?.split('-');
    let (pid, is_near) = (name.next()?.parse().ok()?, name.next()?.parse() == Ok(pid_namespace()));
    let mut file = File::open(path).ok()?;
    if file.try_lock_shared().is_ok() {
        fs::remove_file(path).ok();
        return None;
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).ok()?;
    let word = |at: usize| Some(u64::from_le_bytes(bytes.get(at * 8..at * 8 + 8)?.try_into().ok()?));
    let pid = if is_near { pid } else { locker(&file).unwrap_or(pid) };
    let holding = Holding { pid, kind: KINDS.get(word(0)? as usize)?.0, bytes: word(card + 1)? };
    (holding.bytes > 0).then_some(holding)
}

/// The calling process's memory.
#[derive(Debug)]
pub struct Share {
    world: World,
    file: File,
    held: Vec<u64>,
}

impl Share {
    /// Takes memory if the card has it free.
    pub fn take(&mut self, card: &Card, bytes: u64) -> bool {
        let Ok(turn) = File::open(self.world.dir.join("cards")) else { return false };
        turn.lock().is_ok() && bytes <= self.world.free(card) && self.hold(card, self.held[card.index] + bytes)
    }

    pub fn give_back(&mut self, card: &Card, bytes: u64) {
        self.hold(card, self.held[card.index].saturating_sub(bytes));
    }

    fn hold(&mut self, card: &Card, bytes: u64) -> bool {
        self.held[card.index] = bytes;
        self.file.write_all_at(&bytes.to_le_bytes(), (card.index as u64 + 1) * 8).is_ok()
    }
}

impl Card {
    /// As NVML writes it: `GPU-` and five groups of hex digits.
    pub fn uuid_text(&self) -> String {
        let hex: String = self.uuid.iter().map(|byte| format!("{byte:02x}")).collect();
        format!(
            "{}-{}-{}-{}-{}-{}",
            if self.part_of.is_some() { "MIG" } else { "GPU" },
            &hex[..8],
            &hex[8..12],
            &hex[12..16],
            &hex[16..20],
            &hex[20..]
        )
    }
}
