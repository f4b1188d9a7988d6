//! Every file that nodeboot stores: where it is, its format version, and what becomes of it.
//!
//! The fates of the files at the top of the state and cache directories are read from this table.
//! The other rows only record theirs: such a file shares the fate of its directory or resource.

pub const STATE_DIR: &str = "/var/lib/nodeboot";
pub const CACHE_DIR: &str = "/var/cache/nodeboot";

/// A stored file, or a directory of them.
#[derive(Clone, Copy)]
pub struct File {
    /// Absolute, or else relative to a place that the config names.
    pub path: &'static str,
    /// The version that is written, and the newest that is read. Only JSON has one.
    pub format: Option<u64>,
    pub on_clone: OnClone,
    pub on_bake: OnBake,
    pub on_reset: OnReset,
}

impl File {
    /// Its path inside [`STATE_DIR`].
    pub const fn name(self) -> &'static str {
        self.path.split_at(STATE_DIR.len() + 1).1
    }
}

/// What happens to a file when a copy of the disk boots in another machine.
#[derive(Clone, Copy, PartialEq)]
pub enum OnClone {
    Keep,
    /// It belongs to the former node, and is renamed. So is any unknown file in [`STATE_DIR`].
    SetAside,
}

/// What happens to a file when the disk becomes a machine image.
#[derive(Clone, Copy, PartialEq)]
pub enum OnBake {
    Keep,
    Delete,
    /// It shows that the machine has been a node, so no image is made.
    Refuse,
}

#[derive(Clone, Copy, PartialEq)]
pub enum OnReset {
    Keep,
    Delete,
    /// It stays with `--keep-data`, and goes with `--wipe-data`.
    WithData,
}

macro_rules! table {
    ($($(#[$doc:meta])* $name:ident $path:literal $format:tt $clone:ident $bake:ident $reset:ident)*) => {
        $($(#[$doc])* pub const $name: File = File {
            path: $path,
            format: table!(@format $format),
            on_clone: OnClone::$clone,
            on_bake: OnBake::$bake,
            on_reset: OnReset::$reset,
        };)*
        pub const ALL: &[File] = &[$($name),*];
    };
    (@format -) => { None };
    (@format $version:literal) => { Some($version) };
}

table! {
    //                  Path                                             Format  Clone     Bake    Reset
    /// What the engine has installed.
    STATE               "/var/lib/nodeboot/state.json"                   1       Keep      Keep    Delete
    /// What an unfinished run has added to [`STATE`].
    JOURNAL             "/var/lib/nodeboot/journal"                      1       Keep      Keep    Delete
    /// Allows one run at a time.
    LOCK                "/var/lib/nodeboot/lock"                         -       Keep      Keep    Delete
    /// The files that were there before nodeboot, and that it puts back.
    ORIGINALS           "/var/lib/nodeboot/displaced"                    -       Keep      Keep    Keep
    /// The sysctls' values and the units' states from before a config changed them.
    LIVE_ORIGINALS      "/var/lib/nodeboot/originals.json"               1       Keep      Keep    Delete
    /// Backups of other programs' files that nodeboot replaced and will not put back.
    /// `--wipe-data` deletes the copies of the cluster's keys among them.
    KEPT                "/var/lib/nodeboot/kept"                         -       Keep      Keep    Keep
    /// The login accounts that nodeboot created. They stay after a reset, so this does too.
    ACCOUNTS            "/var/lib/nodeboot/accounts.json"                1       Keep      Keep    Keep
    /// The highest serial of each signed config. Without it, an older config would be accepted.
    SERIALS             "/var/lib/nodeboot/serials.json"                 1       Keep      Keep    Keep
    /// The machine that this disk was installed on, which shows when the disk has been cloned.
    MACHINE             "/var/lib/nodeboot/machine.json"                 1       Keep      Refuse  Delete
    /// `install`'s arguments. They may hold a signed URL, and any user can read a command line.
    BOOTSTRAP           "/var/lib/nodeboot/bootstrap.json"               1       SetAside  Keep    Delete
    /// Says that `up` or `join` has begun on this machine, and has not finished.
    FIRST_RUN           "/var/lib/nodeboot/first-run"                    -       SetAside  Delete  Delete
    BOOT_FAILURE        "/var/lib/nodeboot/boot-failure.json"            1       SetAside  Keep    Delete
    /// The config that the daemon starts with. Each generation's copy has the same format.
    CONFIG              "/var/lib/nodeboot/config.json"                  1       SetAside  Refuse  Delete
    /// The node's copies of the values that it deleted from a secret store (`?delete=true`).
    SINGLE_USE          "/var/lib/nodeboot/single-use.json"              1       SetAside  Refuse  Delete
    /// The configs that were applied, for rollbacks.
    GENERATIONS         "/var/lib/nodeboot/generations"                  -       SetAside  Delete  Delete
    /// The list of generations, with the outcome of each.
    HISTORY             "/var/lib/nodeboot/generations/index.json"       1       SetAside  Delete  Delete
    /// A nodeboot that is known to work. The daemon's unit runs it when the daemon fails.
    ROLLBACK_GUARD      "/var/lib/nodeboot/generations/nodeboot"         -       SetAside  Delete  Delete
    /// Where the node stands with a config change, and how it was before.
    CHANGE              "/var/lib/nodeboot/generations/change.json"      1       SetAside  Delete  Delete
    /// The resources and facts of the last apply, which tell drift from an intended change.
    APPLIED             "/var/lib/nodeboot/applied.json"                 1       SetAside  Delete  Delete
    LAST_RUN            "/var/lib/nodeboot/last-run.json"                1       SetAside  Delete  Delete
    /// How long each step of the last boot took.
    TIMELINE            "/var/lib/nodeboot/timeline.json"                1       SetAside  Delete  Delete
    /// Written by `nodeboot pause`.
    PAUSE               "/var/lib/nodeboot/paused.json"                  1       SetAside  Keep    Delete
    /// Marks the hooks that have run.
    HOOKS               "/var/lib/nodeboot/hooks"                        -       SetAside  Keep    Delete
    /// The cloud's description of this instance, for a boot without the metadata service.
    INSTANCE            "/var/lib/nodeboot/instance.json"                1       SetAside  Keep    Delete
    /// The etcd volume that this node has claimed.
    VOLUME              "/var/lib/nodeboot/volume.json"                  1       SetAside  Keep    Delete
    /// The address of the cluster's DNS, for a worker whose config does not give it.
    CLUSTER_DNS         "/var/lib/nodeboot/cluster-dns.json"             1       SetAside  Keep    Delete
    /// Whether nodeboot runs the control plane that this worker joins.
    CONTROL_PLANE       "/var/lib/nodeboot/control-plane.json"           1       SetAside  Keep    Delete
    /// kubelet's credentials from before nodeboot, which `reset` leaves in place.
    EARLIER_CREDENTIALS "/var/lib/nodeboot/earlier-credentials.json"     1       SetAside  Keep    Delete
    /// What `adopt` found on a kubeadm worker, and needs to hand it back.
    ADOPTION            "/var/lib/nodeboot/adoption.json"                1       SetAside  Refuse  Delete
    /// The copies of that worker's programs, which its config installs.
    ADOPTED_PROGRAMS    "/var/lib/nodeboot/adopted"                      -       SetAside  Refuse  Delete
    /// The last config from kops-controller, which does not answer a node that is Ready.
    KOPS_CONFIG         "/var/lib/nodeboot/kops.json"                    1       SetAside  Keep    Delete
    /// The daemon's own directory, so that no run deletes a file that the daemon is writing.
    DAEMON              "/var/lib/nodeboot/daemon"                       -       SetAside  Keep    Delete
    /// The daemon's status and recent events.
    NODE_STATUS         "/var/lib/nodeboot/daemon/board.json"            1       SetAside  Keep    Delete
    /// The control-plane nodes that discovery has found.
    MEMBER_LIST         "/var/lib/nodeboot/daemon/roster.json"           1       SetAside  Keep    Delete
    /// A signed record which shows that the cluster has been bootstrapped.
    BOOTSTRAP_PROOF     "/var/lib/nodeboot/daemon/bootstrapped.json"     1       SetAside  Keep    Delete
    /// The newest etcd epoch that this machine has seen. It keeps older data from starting.
    ETCD_EPOCH          "/var/lib/nodeboot/daemon/etcd.json"             1       SetAside  Keep    WithData
    /// Where the latest key rotation stands, with its keys, on a control-plane node.
    ROTATION            "/var/lib/nodeboot/daemon/rotation.json"         1       SetAside  Refuse  WithData
    /// The CAs that a worker's cluster has told it to trust, once they have been rotated.
    TRUST               "/var/lib/nodeboot/daemon/trust.json"            1       SetAside  Refuse  Delete
    /// Allows one change of the member state at a time.
    ETCD_LOCK           "/var/lib/nodeboot/daemon/etcd.lock"             -       SetAside  Keep    Delete
    /// Where etcd's data, the snapshots and the keys are, for a later `reset --wipe-data`.
    CLUSTER_DATA        "/var/lib/nodeboot/cluster-data.json"            1       SetAside  Keep    WithData
    /// Where `reset` leaves keys that only the saved config had.
    RESCUED_KEYS        "/var/lib/nodeboot/secrets"                      -       SetAside  Keep    WithData
    SHA256_CACHE        "/var/cache/nodeboot/sha256"                     -       Keep      Keep    Delete
    SHA512_CACHE        "/var/cache/nodeboot/sha512"                     -       Keep      Keep    Delete

    // What `up` and `join` write. They are ordinary configs and credentials.
    /// The node's copies of the config that its cluster holds.
    LAYERS              "/etc/nodeboot/cluster"                          -       Keep      Keep    WithData
    /// A control-plane node's copies of the layers that only workers follow.
    WORKERS_LAYERS      "/etc/nodeboot/cluster-workers"                  -       Keep      Keep    WithData
    /// What sets this node apart from the others. It is written first.
    OWN_CONFIG          "/etc/nodeboot/config.d/00-this-node.yaml"       -       Keep      Keep    WithData
    JOIN_TOKEN          "/etc/nodeboot/token"                            -       Keep      Keep    WithData
    ADMIN_KUBECONFIG    "/etc/nodeboot/admin.kubeconfig"                 -       Keep      Keep    WithData

    // What `adopt` and `kubeadm join` write. It is an ordinary config.
    KUBEADM_CONFIG      "/etc/nodeboot/config.d/00-kubeadm.yaml"         -       Keep      Keep    Delete

    // Resources of a config, which the engine writes and removes.
    /// The settings of the node's load balancer for the API servers.
    BALANCER            "/etc/nodeboot-balancer.json"                    1       Keep      Keep    Delete
    /// The settings of each of the config's `disks`.
    DISKS               "/etc/nodeboot/disks"                            1       Keep      Keep    Delete

    // In `etcd.dataDir`.
    /// Which etcd member and cluster the data belongs to.
    MEMBER_STATE        "seat.json"                                      1       Keep      Keep    WithData
    /// The keys that the data needs. It is in etcd's `member` directory, so it moves with the data.
    NEEDED_KEYS         "nodeboot-keys.json"                             1       Keep      Refuse  WithData
    /// While it exists, the data counts as a copy of a running member's.
    DUPLICATE_MARKER    "duplicate"                                      -       Keep      Keep    WithData
    // In `controlPlane.secrets`.
    ENCRYPTION_KEYS     "encryption-keys.json"                           1       Keep      Keep    WithData
    // In `etcd.snapshots.store`.
    /// Written once, by the node that bootstraps the cluster, so that no second one does.
    /// No reset deletes it from a bucket.
    BOOTSTRAP_CLAIM     "founded.json"                                   1       Keep      Keep    WithData
    // In a bundle from `nodeboot pack`.
    BUNDLE_INDEX        "nodeboot-bundle.json"                           1       Keep      Keep    Keep
    // In a backup from `nodeboot cluster backup`.
    BACKUP_INDEX        "nodeboot-backup.json"                           1       Keep      Keep    Keep
    // In `discovery.store`.
    /// One object for each control-plane node, with its addresses.
    ANNOUNCEMENTS       "members/"                                       1       Keep      Keep    Keep
}

pub fn find(path: &str) -> Option<&'static File> {
    ALL.iter().find(|file| file.path == path)
}

/// The paths in [`STATE_DIR`] that have this fate when an image is baked.
pub fn on_bake(fate: OnBake) -> impl Iterator<Item = &'static str> {
    in_state_dir(move |file| file.on_bake == fate)
}

/// What `reset --keep-data` leaves in [`STATE_DIR`].
pub fn kept_with_data() -> impl Iterator<Item = &'static str> {
    in_state_dir(|file| file.on_reset == OnReset::WithData)
}

fn in_state_dir(is_wanted: impl Fn(&File) -> bool) -> impl Iterator<Item = &'static str> {
    let wanted = ALL.iter().filter(move |file| is_wanted(file));
    (wanted.map(|file| file.path)).filter(|path| path.starts_with(STATE_DIR))
}
