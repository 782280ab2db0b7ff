//! The functions of the boot script, run by bash.

use super::*;

#[test]
fn users_text_stays_text() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("a dir/$(touch ran)'\"");
    let text = "$(touch ran) `touch ran` '; touch ran #\n# EOF\n\\n %s !! é\r\n";
    let programs = NodePrograms::default();
    let mut script = Script::new(&Mirror::default(), &programs).unwrap();
    script.call("write_file", &[path.to_str().unwrap(), "0640", text]).unwrap();

    let mut bash = std::process::Command::new("bash");
    assert!(bash.args(["-c", &script.text]).current_dir(&directory).status().unwrap().success());
    assert_eq!(std::fs::read_to_string(&path).unwrap(), text);
    assert!(!directory.path().join("ran").exists());
}
