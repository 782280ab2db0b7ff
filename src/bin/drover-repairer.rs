fn main() -> std::process::ExitCode {
    drover::repairer()
}
