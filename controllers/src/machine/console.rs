//! The end of a VM's console output, made fit for a status.

const LINES: usize = 12;
const WIDTH: usize = 200;

pub fn excerpt(output: &str) -> String {
    let lines: Vec<_> = output.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    // cloud-init and the login prompt print a good deal after the script has failed.
    let end = lines.iter().rposition(|line| line.contains("drover: failed")).map_or(lines.len(), |index| index + 1);
    let shown = lines[end.saturating_sub(LINES)..end]
        .iter()
        .map(|line| redact(line).chars().filter(|letter| !letter.is_control()).take(WIDTH).collect());
    shown.collect::<Vec<String>>().join("\n")
}

/// Removes bootstrap tokens, long runs that could be keys, and whatever follows a word such as `password`.
fn redact(line: &str) -> String {
    const REMOVED: &str = "[removed]";
    let lower = line.to_ascii_lowercase();
    let labels =
        ["password", "passwd", "secret", "token", "authorization", "apikey", "api_key", "api-key", "access_key"];
    let label_ends =
        labels.iter().flat_map(|label| lower.match_indices(label).map(|(start, label)| start + label.len()));
    let value_start =
        label_ends.filter(|&end| lower[end..].trim_start_matches(['"', '\'', ' ']).starts_with([':', '='])).min();
    let is_part = |letter: char| letter.is_ascii_alphanumeric() || "+._".contains(letter);
    let is_secret = |word: &str| {
        let pieces: Vec<_> = word.split('.').collect();
        let is_token = pieces.windows(2).any(|pair| (pair[0].len(), pair[1].len()) == (6, 16));
        is_token
            || pieces.iter().any(|piece| piece.len() >= 20 && piece.contains(|letter: char| letter.is_ascii_digit()))
    };
    let words = line[..value_start.unwrap_or(line.len())].split_inclusive(|letter| !is_part(letter)).map(|piece| {
        let word = piece.trim_end_matches(|letter| !is_part(letter));
        if is_secret(word) { format!("{REMOVED}{}", &piece[word.len()..]) } else { piece.into() }
    });
    words.chain(value_start.map(|_| format!(" {REMOVED}"))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cause_stays_and_the_secrets_go() {
        let key = "0123456789abcdef".repeat(4);
        let output = format!(
            "kubeadm join --token abc123.0123456789abcdef.\r\n--certificate-key {key}\nDB_PASSWORD=hunter2 é\n\
             cannot reach https://10.0.0.1:6443/api: the token has expired\ndrover: failed in join_cluster with status 1\nlogin:"
        );
        let wanted = "kubeadm join --token [removed]\n--certificate-key [removed]\nDB_PASSWORD [removed]\n\
                      cannot reach https://10.0.0.1:6443/api: the token has expired\ndrover: failed in join_cluster with status 1";
        assert_eq!(excerpt(&output), wanted);
    }
}
