//! HTTP APIs, served on a loopback socket.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use evenkeel_compare::{ErrorKind, Side};

use crate::fixture::{Folder, assert_names, compare, comparison, finish, gzip, preview, side};

struct Server {
    address: String,
    /// Each request's line and headers, and when it came.
    requests: Arc<Mutex<Vec<(String, Instant)>>>,
}

impl Server {
    /// `answer` is given the request's target and number, and returns the status with any headers, and the body.
    /// An empty status never answers.
    fn start<B: AsRef<[u8]>>(answer: impl Fn(&str, usize) -> (String, B) + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server =
            Self { address: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = server.requests.clone();
        std::thread::spawn(move || {
            let mut unanswered = Vec::new();
            for (number, mut socket) in listener.incoming().flatten().enumerate() {
                let lines = BufReader::new(&socket).lines().map_while(Result::ok);
                let request = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
                requests.lock().unwrap().push((request.clone(), Instant::now()));
                match answer(request.split(' ').nth(1).unwrap(), number) {
                    (head, _) if head.is_empty() => unanswered.push(socket),
                    (head, body) => {
                        let length = body.as_ref().len();
                        _ = write!(
                            socket,
                            "HTTP/1.1 {head}\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n"
                        );
                        _ = socket.write_all(body.as_ref());
                    }
                }
            }
        });
        server
    }

    fn side(&self, settings: &str) -> Side {
        side(&format!("url = '{}/list?token=hunter2'\nheaders.X-Key = 'hunter2'\n{settings}", self.address))
    }

    fn requests(&self) -> Vec<(String, Instant)> {
        self.requests.lock().unwrap().clone()
    }
}

fn ok(body: impl Into<String>) -> (String, String) {
    ("200 OK".into(), body.into())
}

/// Five records, two a page, reachable by every kind of paging.
fn paged(target: &str, _: usize) -> (String, String) {
    let number =
        |name: &str| target.split(['?', '&']).find_map(|pair| pair.strip_prefix(name)?.parse::<usize>().ok());
    let start = number("from=").or(number("page=").map(|page| (page - 1) * 2)).unwrap_or(0);
    let records: Vec<_> =
        (start + 1..=5).take(2).map(|id| format!("{{\"id\":{id},\"amount\":{id}.10}}")).collect();
    let (more, next) = (start + 2 < 5, format!("/list?token=hunter2&from={}", start + 2));
    let pointers = if more { format!(",\"cursor\":{},\"url\":\"{next}\"", start + 2) } else { String::new() };
    let link = if more {
        format!("\r\nLink: </list>; rel=\"first\", <{next}>; rel=\"next\"")
    } else {
        String::new()
    };
    (
        format!("200 OK{link}"),
        format!("{{\"data\":[{}],\"meta\":{{\"more\":{more},\"total\":5{pointers}}}}}", records.join(",")),
    )
}

#[tokio::test]
async fn every_kind_of_paging_reads_every_record_with_the_credentials() {
    let folder = Folder::new();
    let ours = folder.file("ours.csv", "id,amount\n1,1.1\n2,2.1\n3,3.1\n4,4.1\n5,5.2\n", "");
    for (paging, requests) in [
        ("", 3),
        ("next = 'meta.url'", 3),
        ("cursor = 'meta.cursor', param = 'from'", 3),
        ("after = 'id', param = 'from', more = 'meta.more'", 3),
        ("page = 'page', total = 'meta.total'", 4),
        ("offset = 'from'", 4),
    ] {
        let server = Server::start(paged);
        let api = server.side(&format!("records = 'data'\npaging = {{ {paging} }}"));
        let outcome = compare(&ours, &api, "key = 'id'\nfields.amount = 'decimal'").await;
        assert_eq!(outcome.brief(), ["mismatch 5 amount"], "{paging}");
        assert_eq!(server.requests().len(), requests, "{paging}");
        assert!(
            server
                .requests()
                .iter()
                .all(|(request, _)| request.contains("x-key: hunter2") && request.contains("token=hunter2"))
        );
        assert!(!format!("{outcome:?} {api:?}").contains("hunter2"));
    }
}

#[test]
fn retry_after_is_honoured_and_a_hung_request_is_repeated() {
    let server = Server::start(|_, number| match number {
        0 => ("429 Too Many Requests\r\nRetry-After: 1".into(), String::new()),
        1 => Default::default(),
        _ => ok("[{\"id\":1}]"),
    });
    assert_eq!(preview(&server.side("timeout = '1s'")).unwrap().len(), 1);
    let requests = server.requests();
    assert!(requests.len() >= 3 && requests[1].1 - requests[0].1 >= Duration::from_secs(1));
}

#[test]
fn a_compressed_page_is_read_and_counts_against_the_limit_as_unpacked() {
    let served = |body: Vec<u8>| {
        preview(
            &Server::start(move |_, _| ("200 OK\r\nContent-Encoding: gzip".into(), body.clone()))
                .side("retries = 0"),
        )
    };
    let page = gzip("[{\"id\":1},{\"id\":2}]");
    assert_eq!(served(page.clone()).unwrap().len(), 2);
    assert_names(&served(page[..page.len() - 6].into()).unwrap_err(), &["broke off"]);
    assert_names(&served(gzip(vec![b' '; 129 << 20])).unwrap_err(), &["past the limit"]);
}

#[test]
fn a_list_that_cannot_be_read_whole_fails_and_shows_no_token() {
    let elsewhere = Server::start(|_, _| ok("[]"));
    let cases = [
        ("503 Service Unavailable".to_owned(), "", "retries = 1", "on try 2"),
        ("429 Slow Down\r\nRetry-After: Fri, 31 Dec 2100 00:00:00 GMT".into(), "", "", "as it asks"),
        ("401 Unauthorized".into(), "", "", "`headers`"),
        ("404 Not Found".into(), "", "", "404"),
        (format!("302 Found\r\nLocation: {}", elsewhere.address), "", "", "not followed"),
        (format!("200 OK\r\nLink: <{}>; rel=next", elsewhere.address), "[]", "", "another server"),
        ("200 OK".into(), "[{\"id\":1}", "", "not valid JSON"),
        ("200 OK".into(), "{\"error\":\"busy\"}", "records = 'data'", "no list of records"),
        ("200 OK".into(), "{\"data\":[],\"has_more\":true}", "records = 'data'", "`paging`"),
        ("200 OK".into(), "{\"data\":[],\"n\":2}", "records = 'data'\npaging.total = 'n'", "counts 2"),
        ("200 OK".into(), "[{\"id\":1}]", "paging.page = 'ignored'", "repeats an earlier page"),
    ];
    for (head, body, settings, cause) in cases {
        let error = preview(&Server::start(move |_, _| (head.clone(), body)).side(settings)).unwrap_err();
        assert_names(&error, &["/list, page", cause]);
        assert!(!error.to_string().contains("hunter2"), "{error}");
        assert_eq!(
            error.kind() == ErrorKind::Unavailable,
            cause.contains("on try") || cause.contains("asks")
        );
    }
    assert_eq!(elsewhere.requests().len(), 0);
}

#[tokio::test]
async fn one_key_is_looked_up_and_stays_text_in_the_url() {
    let server = Server::start(|target, _| match target {
        "/one/a%2Fb%3Fc" => ok("{\"id\":\"a/b?c\",\"v\":2}"),
        _ => ("404 Not Found".into(), String::new()),
    });
    let (folder, api) = (Folder::new(), server.side(&format!("lookup = '{}/one/{{id}}'", server.address)));
    let ours = folder.file("ours.csv", "id,v\na/b?c,1\nd,1\n", "");
    for (key, found) in [("a/b?c", "mismatch a/b?c v"), ("d", "only_left d")] {
        assert_eq!(finish(comparison(&ours, &api, "key = 'id'").only([key])).await.unwrap().brief(), [found]);
    }
    assert_eq!(server.requests().len(), 2);
}
