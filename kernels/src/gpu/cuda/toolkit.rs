//! Finding CUDA's libraries: in a toolkit, on the library path, or in NVIDIA's pip wheels.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, fmt, fs};

use anyhow::{Context, Result, anyhow, bail};

use super::symbols::{self, CublasLt, Nccl, Nvrtc};

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct Version {
    pub major: u32,
    pub minor: u32,
}

/// What to look for where there is no driver to ask.
pub const NEWEST: Version = Version { major: 13, minor: 0 };

impl Version {
    /// 12080 is 12.8.
    pub fn from_number(number: u32) -> Self {
        Self { major: number / 1000, minor: number % 1000 / 10 }
    }

    /// The command that installs these parts of this version.
    pub fn install<const N: usize>(self, parts: [&str; N]) -> String {
        let wheel = |part| match (self.major, part) {
            // cuBLAS has minor versions of its own, and any will do.
            (12, "cublas") => "nvidia-cublas-cu12".into(),
            (major, "cublas") => format!("'nvidia-cublas=={major}.*'"),
            (major, "nccl") => format!("nvidia-nccl-cu{major}"),
            (12, "crt") => format!("'nvidia-cuda-nvcc-cu12=={self}.*'"),
            (12, part) => format!("'nvidia-cuda-{part}-cu12=={self}.*'"),
            (_, part) => format!("'nvidia-cuda-{part}=={self}.*'"),
        };
        format!("pip install {}", parts.map(wheel).join(" "))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// The libraries of one major version of CUDA.
pub struct Toolkit {
    /// NVRTC's.
    pub version: Version,
    pub nvrtc_path: PathBuf,
    pub(super) nvrtc: Nvrtc,
    /// Where to look, in order.
    folders: Vec<PathBuf>,
    /// Hundreds of megabytes each, so they are loaded only if they are used.
    blas: Lazy<CublasLt>,
    nccl: Lazy<Nccl>,
}

type Lazy<Symbols> = OnceLock<Result<(PathBuf, Symbols), String>>;

fn version_by(ask: impl FnOnce(&mut i32, &mut i32)) -> Version {
    let (mut major, mut minor) = (0, 0);
    ask(&mut major, &mut minor);
    Version { major: major as u32, minor: minor as u32 }
}

impl Toolkit {
    /// The newest that the driver can run, preferring one that has cuBLASLt too.
    pub fn find(driver: Version) -> Result<Toolkit> {
        let folders = folders();
        let has = |name, major| locate(&folders, name, major).is_some();
        let usable = Vec::from_iter(
            [NEWEST.major, 12].into_iter().filter(|&major| major <= driver.major && has("nvrtc", major)),
        );
        let Some(&major) = usable.iter().find(|&&major| has("cublasLt", major)).or(usable.first()) else {
            let advice = if driver.major > NEWEST.major { NEWEST } else { driver }.install(["nvrtc", "cublas"]);
            bail!("CUDA's libnvrtc was not found; run `{advice}`, or set CUDA_PATH to a toolkit");
        };
        Toolkit::load(major, folders)
    }

    /// Burn asks the system for NVRTC by name. That is the one that a toolkit has loaded, unless the library path
    /// offers another.
    pub(super) fn version_for_burn() -> Version {
        // SAFETY: both pointers are valid, and a loaded toolkit means that the library is found.
        version_by(|major, minor| unsafe { _ = cudarc::nvrtc::sys::nvrtcVersion(major, minor) })
    }

    /// From the wheels in one folder of Python packages, and nowhere else.
    pub fn in_wheels(site_packages: &Path, major: u32) -> Result<Toolkit> {
        Toolkit::load(major, wheel_folders(site_packages))
    }

    fn load(major: u32, folders: Vec<PathBuf>) -> Result<Toolkit> {
        let nvrtc_path =
            locate(&folders, "nvrtc", major).with_context(|| format!("libnvrtc.so.{major} was not found"))?;
        let nvrtc = Nvrtc::load(&nvrtc_path)?;
        // SAFETY: both pointers are valid.
        let version = version_by(|major, minor| unsafe { _ = (nvrtc.nvrtcVersion)(major, minor) });
        // NVRTC asks the system for this by name, which finds a wheel's only if it is loaded already.
        let builtins = nvrtc_path.with_file_name(format!("libnvrtc-builtins.so.{version}"));
        if builtins.exists() {
            symbols::open(&builtins)?;
        }
        Ok(Toolkit { version, nvrtc_path, nvrtc, folders, blas: Lazy::new(), nccl: Lazy::new() })
    }

    /// Loads a library, and resolves every function of it that we call.
    fn library<'a, T>(
        &self,
        slot: &'a Lazy<T>,
        (name, major, wheel): (&str, u32, &str),
        load: fn(&Path) -> Result<T>,
    ) -> Result<(&'a Path, &'a T)> {
        let find = || {
            let advice = || format!("lib{name}.so.{major} was not found; run `{}`", self.version.install([wheel]));
            let path = locate(&self.folders, name, major).with_context(advice)?;
            load(&path).map(|symbols| (path, symbols))
        };
        let found = slot.get_or_init(|| find().map_err(|error| format!("{error:#}")));
        found.as_ref().map(|(path, symbols)| (path.as_path(), symbols)).map_err(|error| anyhow!("{error}"))
    }

    pub fn blas(&self) -> Result<(&Path, &CublasLt)> {
        self.library(&self.blas, ("cublasLt", self.version.major, "cublas"), CublasLt::load)
    }

    pub fn nccl(&self) -> Result<(&Path, &Nccl)> {
        self.library(&self.nccl, ("nccl", 2, "nccl"), Nccl::load)
    }

    /// The folders that hold CUDA's headers. Only the burn engine needs them.
    pub fn header_folders(&self) -> Result<Vec<PathBuf>> {
        let beside = self.nvrtc_path.ancestors().skip(2).take(2).map(|root| root.join("include"));
        let others = self.folders.iter().filter_map(|folder| Some(folder.parent()?.join("include")));
        let suits = |folder: &PathBuf| runtime_major(folder).is_none_or(|major| major == self.version.major);
        let (candidates, mut found): (Vec<_>, Vec<PathBuf>) =
            (beside.chain(others).filter(suits).collect(), Vec::new());
        for header in ["cuda_runtime.h", "crt/host_config.h"] {
            let folder = found.iter().chain(&candidates).find(|folder| folder.join(header).exists());
            let advice = self.version.install(["runtime", "crt"]);
            found.push(
                folder
                    .with_context(|| format!("the burn engine needs CUDA's header {header}; run `{advice}`"))?
                    .clone(),
            );
        }
        found.dedup();
        Ok(found)
    }

    /// Burn finds NVRTC as we loaded it, but looks for headers only in `$CUDA_PATH/include`.
    pub(crate) fn show_headers_to_burn(&self) -> Result<()> {
        static SHOWN: AtomicBool = AtomicBool::new(false);
        if SHOWN.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        let root = match &self.header_folders()?[..] {
            [whole] => whole.join(".."),
            // The wheels of CUDA 12 each hold a part.
            parts => {
                let root = tempfile::Builder::new().prefix("nwm-cuda-").tempdir()?.keep();
                fs::create_dir(root.join("include"))?;
                for header in parts.iter().flat_map(|part| entries(part)) {
                    let link = root.join("include").join(header.file_name().unwrap_or_default());
                    if !link.exists() {
                        std::os::unix::fs::symlink(header, link)?;
                    }
                }
                root
            }
        };
        // SAFETY: this runs once, before any work is on a GPU, while the other threads only wait for work.
        unsafe { env::set_var("CUDA_PATH", root) };
        Ok(())
    }
}

/// The version of CUDA that a folder of headers belongs to, if it says.
fn runtime_major(headers: &Path) -> Option<u32> {
    let text = fs::read_to_string(headers.join("cuda_runtime_api.h")).ok()?;
    let number = text.lines().find_map(|line| line.strip_prefix("#define CUDART_VERSION"))?;
    Some(Version::from_number(number.trim().parse().ok()?).major)
}

fn locate(folders: &[PathBuf], library: &str, major: u32) -> Option<PathBuf> {
    folders.iter().map(|folder| folder.join(format!("lib{library}.so.{major}"))).find(|path| path.exists())
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// CUDA 13's wheels share `nvidia/cu13/lib`; CUDA 12's each have `nvidia/NAME/lib`.
fn wheel_folders(site_packages: &Path) -> Vec<PathBuf> {
    entries(&site_packages.join("nvidia")).into_iter().map(|wheel| wheel.join("lib")).collect()
}

/// What the user has pointed at, then Python's packages, then the system's usual places.
fn folders() -> Vec<PathBuf> {
    let listed = |variable| {
        Vec::from_iter(env::split_paths(&env::var_os(variable).unwrap_or_default()).filter(|path| path.is_absolute()))
    };
    let in_toolkit = |root: PathBuf| ["lib64", "lib"].map(|folder| root.join(folder));
    let own_prefix = env::current_exe().ok().and_then(|exe| Some(exe.parent()?.parent()?.to_owned()));
    let environments = own_prefix.into_iter().chain(listed("VIRTUAL_ENV")).chain(listed("CONDA_PREFIX"));
    let site_packages =
        environments.flat_map(|prefix| entries(&prefix.join("lib"))).map(|python| python.join("site-packages"));
    let installed =
        entries(Path::new("/usr/local")).into_iter().rev().filter(|path| path.to_string_lossy().contains("cuda"));

    let mut folders = Vec::from_iter(["CUDA_PATH", "CUDA_HOME"].into_iter().flat_map(listed).flat_map(in_toolkit));
    folders.extend(listed("LD_LIBRARY_PATH"));
    folders.extend(site_packages.chain(python_path()).flat_map(|packages| wheel_folders(&packages)));
    folders.extend(
        listed("CONDA_PREFIX")
            .into_iter()
            .chain(installed)
            .chain(["/opt/cuda".into(), "/usr".into()])
            .flat_map(in_toolkit),
    );
    folders.push(format!("/usr/lib/{}-linux-gnu", env::consts::ARCH).into());
    folders
}

/// Empty where there is no Python.
fn python_path() -> Vec<PathBuf> {
    let output = Command::new("python3").args(["-c", "import sys; print(*sys.path[1:], sep='\\n')"]).output();
    output
        .map(|output| String::from_utf8_lossy(&output.stdout).lines().map(PathBuf::from).collect())
        .unwrap_or_default()
}
