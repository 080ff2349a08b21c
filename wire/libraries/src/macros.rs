//! What makes a table short: definitions, which are replaced as text, and families of names.

use rustc_hash::FxHashMap;

use crate::Element;
use crate::tokens::Fault;

/// The definitions so far, by name: the letters of their parameters, and their text.
#[derive(Default)]
pub struct Definitions(FxHashMap<String, (Vec<char>, String)>);

impl Definitions {
    /// Adds `name(A, B) = text` or `name = text`.
    pub fn define(&mut self, line: &str) -> Result<(), Fault> {
        let (head, text) = line.split_once(" = ").ok_or("a definition needs ` = `")?;
        let (name, letters) = head.split_once('(').unwrap_or((head, ""));
        let letters = letters.chars().filter(char::is_ascii_uppercase).collect();
        self.0.insert(name.to_owned(), (letters, text.to_owned()));
        Ok(())
    }

    /// Replaces each `@name` or `@name(a, b)` by its text.
    pub fn expand(&self, mut line: &str) -> Result<String, Fault> {
        let mut expanded = String::new();
        while let Some((before, rest)) = line.split_once('@') {
            let end = rest.find(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
            let (name, rest) = rest.split_at(end.unwrap_or(rest.len()));
            let (letters, text) = self.0.get(name).ok_or(format!("@{name} is not defined"))?;
            let (values, rest) = match letters.is_empty() {
                true => (Vec::new(), rest),
                false => values(rest).ok_or(format!("@{name} needs arguments"))?,
            };
            if values.len() != letters.len() {
                return Err(format!("@{name} takes {} arguments", letters.len()));
            }
            let substitute =
                |text: String, (letter, value)| text.replace(&format!("${letter}"), value);
            let text = letters.iter().zip(values).fold(text.clone(), substitute);
            expanded += before;
            expanded += &self.expand(&text)?;
            line = rest;
        }
        Ok(expanded + line)
    }
}

/// The items of the list in parentheses that starts `text`, and what follows it.
fn values(text: &str) -> Option<(Vec<&str>, &str)> {
    let text = text.strip_prefix('(')?;
    let (mut values, mut start, mut depth) = (Vec::new(), 0, 0);
    for (index, letter) in text.char_indices() {
        match letter {
            '(' => depth += 1,
            ')' if depth > 0 => depth -= 1,
            ',' | ')' if depth == 0 => {
                values.push(text[start..index].trim());
                start = index + 1;
                if letter == ')' {
                    return Some((values, &text[start..]));
                }
            }
            _ => {}
        }
    }
    None
}

/// What `T` and `R` stand for in one member of a family: its numbers, and their real parts.
pub type Numbers = Option<(Element, Element)>;

/// The names that a pattern such as `cublas{S,D,Sc=C}name` stands for.
pub fn family(pattern: &str) -> Vec<(String, Numbers)> {
    let parts = pattern.split_once('{');
    let parts = parts.and_then(|(start, rest)| Some((start, rest.split_once('}')?)));
    let Some((start, (members, end))) = parts else {
        return vec![(pattern.to_owned(), None)];
    };
    let member = |member: &str| {
        let (letters, precision) = member.split_once('=').unwrap_or((member, member));
        let numbers = match precision.chars().next().map(|it| it.to_ascii_uppercase()) {
            Some('H') => Some((Element::Opaque(2), Element::Opaque(2))),
            Some('S') => Some((Element::Float(4), Element::Float(4))),
            Some('D') => Some((Element::Float(8), Element::Float(8))),
            Some('C') => Some((Element::Opaque(8), Element::Float(4))),
            Some('Z') => Some((Element::Opaque(16), Element::Float(8))),
            _ => None,
        };
        let name = format!("{start}{letters}");
        let ends = family(end).into_iter();
        ends.map(move |(end, _)| (format!("{name}{end}"), numbers))
    };
    members.split(',').flat_map(member).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn definitions_nest_and_join_words() {
        let mut definitions = Definitions::default();
        definitions.define("pair(X, N) = $X[$N], inc$X").unwrap();
        definitions
            .define("both = @pair(x, max(m, n)); @pair(y, 1)")
            .unwrap();
        let expanded = definitions.expand("f(@both)").unwrap();
        assert_eq!(expanded, "f(x[max(m, n)], incx; y[1], incy)");
        assert!(definitions.expand("@pair(x)").is_err());
        assert!(definitions.expand("@other").is_err());
    }

    #[test]
    fn a_family_has_each_combination_with_its_first_letters_types() {
        let members = family("f{S,Dz=Z}{,_x}");
        let names: Vec<_> = members.iter().map(|(name, _)| name.as_str()).collect();
        assert_eq!(names, ["fS", "fS_x", "fDz", "fDz_x"]);
        assert_eq!(members[3].1, Some((Element::Opaque(16), Element::Float(8))));
    }
}
