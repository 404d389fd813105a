//! Lets the tests that need something from outside be reported as ignored where it is not given.

fn main() {
    for (variable, flag) in [("NWM_TEST_DATA", "test_data"), ("NWM_TEST_PYTHON", "test_python")] {
        println!("cargo::rerun-if-env-changed={variable}");
        println!("cargo::rustc-check-cfg=cfg({flag})");
        if std::env::var_os(variable).is_some_and(|value| !value.is_empty()) {
            println!("cargo::rustc-cfg={flag}");
        }
    }
}
