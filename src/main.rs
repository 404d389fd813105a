fn main() -> std::process::ExitCode {
    nwm::main()
}
