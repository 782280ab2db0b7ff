fn main() -> std::process::ExitCode {
    drover::drover()
}
