//! Parses a condition, which is written as in SQL.

use std::cmp::Ordering::{self, Equal, Greater, Less};

use super::{Check, Filter, Test, Tree};
use crate::{
    Value, Variables,
    error::{Error, Result, invalid, quoted},
    limits,
};

const OPERATORS: [(&str, &[Ordering]); 6] = [
    ("<=", &[Less, Equal]),
    (">=", &[Greater, Equal]),
    ("<", &[Less]),
    (">", &[Greater]),
    ("==", &[Equal]),
    ("=", &[Equal]),
];

pub(super) fn parse(text: &str, variables: &Variables) -> Result<Filter> {
    let mut parser = Parser { rest: text.trim(), variables, tests: Vec::new() };
    let tree = parser.any(0)?;
    if parser.rest.is_empty() {
        Ok(Filter { tree, tests: parser.tests })
    } else {
        Err(parser.expected("AND or OR"))
    }
}

struct Parser<'a> {
    rest: &'a str,
    variables: &'a Variables,
    tests: Vec<Test>,
}

impl<'a> Parser<'a> {
    fn any(&mut self, depth: usize) -> Result<Tree> {
        let mut branches = vec![self.all(depth)?];
        while self.keyword("or") {
            branches.push(self.all(depth)?);
        }
        Ok(Tree::Any(branches))
    }

    fn all(&mut self, depth: usize) -> Result<Tree> {
        let mut branches = vec![self.factor(depth)?];
        while self.keyword("and") {
            branches.push(self.factor(depth)?);
        }
        Ok(Tree::All(branches))
    }

    fn factor(&mut self, depth: usize) -> Result<Tree> {
        if depth > limits::NESTING {
            return Err(invalid!("it is nested past the limit of {} levels", limits::NESTING));
        }
        if self.keyword("not") {
            return Ok(Tree::Not(Box::new(self.factor(depth + 1)?)));
        }
        if self.symbol("(") {
            let inside = self.any(depth + 1)?;
            return self.require(")").map(|()| inside);
        }
        self.test()
    }

    fn test(&mut self) -> Result<Tree> {
        let column = self.between('"').or_else(|| self.word().map(str::to_owned));
        let column = column.ok_or_else(|| self.expected("a column"))?;
        let is = self.keyword("is");
        let mut negated = self.keyword("not");
        let (check, literals) = if is {
            self.keyword("null").then(|| (Check::Null, Vec::new())).ok_or_else(|| self.expected("NULL"))?
        } else if self.keyword("in") {
            (Check::Order(&[Equal]), self.list()?)
        } else if self.keyword("like") {
            (Check::Like(like(&self.literal()?.into_text().unwrap_or_default())?), Vec::new())
        } else if negated {
            return Err(self.expected("IN or LIKE"));
        } else if self.symbol("!=") || self.symbol("<>") {
            negated = true;
            (Check::Order(&[Equal]), vec![self.literal()?])
        } else {
            let operator = OPERATORS.iter().find(|(symbol, _)| self.symbol(symbol));
            let (_, accepted) = operator.ok_or_else(|| self.expected("one of = != < <= > >= IN LIKE IS"))?;
            (Check::Order(accepted), vec![self.literal()?])
        };
        let test = Tree::Test(self.tests.len());
        self.tests.push(Test { column, check, literals });
        Ok(if negated { Tree::Not(Box::new(test)) } else { test })
    }

    fn list(&mut self) -> Result<Vec<Value<'static>>> {
        self.require("(")?;
        let mut literals = vec![self.literal()?];
        while self.symbol(",") {
            literals.push(self.literal()?);
        }
        self.require(")").map(|()| literals)
    }

    fn literal(&mut self) -> Result<Value<'static>> {
        if let Some(text) = self.between('\'') {
            return self.variables.fill(&text, str::to_owned).map(Value::from);
        }
        if let Some(truth) = [true, false].into_iter().find(|truth| self.keyword(&truth.to_string())) {
            return Ok(Value::Boolean(truth));
        }
        let error = self.expected("a number, TRUE, FALSE or text in single quotes");
        self.word().and_then(|word| word.parse().ok()).map(Value::Number).ok_or(error)
    }

    /// Takes text between two of these quotes, in which a doubled quote is one.
    fn between(&mut self, quote: char) -> Option<String> {
        let (mut pieces, mut rest) = (Vec::new(), self.rest);
        while let Some(inside) = rest.strip_prefix(quote) {
            let piece;
            (piece, rest) = inside.split_once(quote)?;
            pieces.push(piece);
        }
        self.rest = rest.trim_start();
        (!pieces.is_empty()).then(|| pieces.join(&quote.to_string()))
    }

    fn word(&mut self) -> Option<&'a str> {
        let end =
            self.rest.find(|character: char| character.is_whitespace() || "()<>=!,'\"".contains(character));
        let (word, rest) = self.rest.split_at(end.unwrap_or(self.rest.len()));
        self.rest = rest.trim_start();
        (!word.is_empty()).then_some(word)
    }

    fn keyword(&mut self, keyword: &str) -> bool {
        let before = self.rest;
        let found = self.word().is_some_and(|word| word.eq_ignore_ascii_case(keyword));
        if !found {
            self.rest = before;
        }
        found
    }

    fn symbol(&mut self, symbol: &str) -> bool {
        self.rest.strip_prefix(symbol).map(|rest| self.rest = rest.trim_start()).is_some()
    }

    fn require(&mut self, symbol: &str) -> Result<()> {
        if self.symbol(symbol) { Ok(()) } else { Err(self.expected(symbol)) }
    }

    fn expected(&self, what: &str) -> Error {
        match self.rest {
            "" => invalid!("expected {what} at its end"),
            rest => invalid!("expected {what} at {}", quoted(rest)),
        }
    }
}

fn like(pattern: &str) -> Result<glob::Pattern> {
    let mut wildcards = glob::Pattern::escape(pattern).replace('_', "?");
    while wildcards.contains("%%") {
        wildcards = wildcards.replace("%%", "%");
    }
    glob::Pattern::new(&wildcards.replace('%', "*")).map_err(|error| invalid!("{}: {error}", quoted(pattern)))
}
