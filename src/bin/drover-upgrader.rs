fn main() -> std::process::ExitCode {
    drover::upgrader()
}
