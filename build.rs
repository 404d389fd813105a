//! Lets the tests that need something from outside be reported as ignored where it is not given.

fn main() {
    for need in ["data", "python", "cuda", "vulkan", "root", "browser"] {
        let variable = format!("NWM_TEST_{}", need.to_uppercase());
        println!("cargo::rerun-if-env-changed={variable}");
        println!("cargo::rustc-check-cfg=cfg(test_{need})");
        if std::env::var_os(variable).is_some_and(|value| !value.is_empty()) {
            println!("cargo::rustc-cfg=test_{need}");
        }
    }
}
