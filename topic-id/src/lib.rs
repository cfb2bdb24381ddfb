//! The ids of Kafka topics, which tell a topic from an earlier one of its name.
//!
//! librdkafka has a call for them, and the `rdkafka` crate does not wrap it. Making that call here keeps the client's
//! own connections, with their TLS and logins. A second implementation of the protocol would have to repeat those.

use std::{
    collections::HashMap,
    ffi::{CStr, CString, c_char, c_int},
    ptr::{self, NonNull},
    time::Duration,
};

use rdkafka::{
    ClientContext, bindings as c,
    client::Client,
    error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code},
};

/// A topic that exists.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topic {
    /// The cluster's id and the topic's, with a slash between them.
    pub id: String,
    /// False if the broker has no ids for topics, as before Kafka 2.8. `id` then tells only clusters apart.
    pub is_unique: bool,
    /// How many partitions it has.
    pub partitions: i32,
}

/// Asks a broker, never the client's cache, about these topics. Those that do not exist, or that the client may not
/// see, are left out. It blocks.
///
/// # Errors
///
/// If no broker answers within `deadline`, or a name is empty, repeated or has a zero byte.
pub fn describe<C: ClientContext>(
    client: &Client<C>,
    names: &[String],
    deadline: Duration,
) -> KafkaResult<HashMap<String, Topic>> {
    let millis = c_int::try_from(deadline.as_millis()).unwrap_or(c_int::MAX);
    let answer = ask(client, names, millis)?;
    let cluster = cluster_id(client);
    let mut topics = HashMap::new();
    // SAFETY: `answer` is a live event, and its kind is checked before it is read as a result. It owns all that the
    // accessors return, and outlives this block, which keeps only copies. Each index is below the count.
    unsafe {
        let result = c::rd_kafka_event_DescribeTopics_result(answer.as_ptr());
        match Code::from(c::rd_kafka_event_error(answer.as_ptr())) {
            Code::NoError if result.is_null() => return Err(KafkaError::AdminOp(Code::BadMessage)),
            Code::NoError => {}
            code => return Err(KafkaError::AdminOp(code)),
        }
        let mut count = 0;
        let descriptions = c::rd_kafka_DescribeTopics_result_topics(result, &mut count);
        for index in 0..count {
            let topic = *descriptions.add(index);
            // This takes a null pointer for no error.
            match Code::from(c::rd_kafka_error_code(c::rd_kafka_TopicDescription_error(topic))) {
                Code::NoError => {}
                Code::UnknownTopicOrPartition | Code::TopicAuthorizationFailed => continue,
                code => return Err(KafkaError::AdminOp(code)),
            }
            let uuid = c::rd_kafka_TopicDescription_topic_id(topic);
            let high = c::rd_kafka_Uuid_most_significant_bits(uuid);
            let low = c::rd_kafka_Uuid_least_significant_bits(uuid);
            let mut partitions = 0;
            c::rd_kafka_TopicDescription_partitions(topic, &mut partitions);
            let name = CStr::from_ptr(c::rd_kafka_TopicDescription_name(topic)).to_string_lossy();
            let id = format!("{cluster}/{high:016x}{low:016x}");
            topics
                .insert(name.into(), Topic { id, is_unique: high | low != 0, partitions: partitions as i32 });
        }
    }
    Ok(topics)
}

fn ask<C: ClientContext>(
    client: &Client<C>,
    names: &[String],
    millis: c_int,
) -> KafkaResult<Owned<c::rd_kafka_event_t>> {
    let names = names.iter().map(|name| CString::new(name.as_str())).collect::<Result<Vec<_>, _>>()?;
    let mut names: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
    let client = client.native_ptr();
    let mut problem: [c_char; 256] = [0; 256];
    // SAFETY: the client is borrowed for the whole call, and may be used from any thread. The names and `problem` are
    // passed with their lengths. Each object is paired with its own destructor. The request copies the topics and
    // the options, and holds its own reference to the queue, so they may go before it is answered.
    unsafe {
        let topics = c::rd_kafka_TopicCollection_of_topic_names(names.as_mut_ptr(), names.len());
        let topics = Owned::new(topics, c::rd_kafka_TopicCollection_destroy)?;
        let options =
            c::rd_kafka_AdminOptions_new(client, c::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS);
        let options = Owned::new(options, c::rd_kafka_AdminOptions_destroy)?;
        c::rd_kafka_AdminOptions_set_request_timeout(
            options.as_ptr(),
            millis,
            problem.as_mut_ptr(),
            problem.len(),
        );
        let queue = Owned::new(c::rd_kafka_queue_new(client), c::rd_kafka_queue_destroy)?;
        c::rd_kafka_DescribeTopics(client, topics.as_ptr(), options.as_ptr(), queue.as_ptr());
        // The request answers its own timeout with an event.
        let event = c::rd_kafka_queue_poll(queue.as_ptr(), millis.saturating_add(1000));
        Owned::new(event, c::rd_kafka_event_destroy)
    }
}

/// The id in the client's latest answer from a broker. `Client::fetch_cluster_id` would leak it on every call.
fn cluster_id<C: ClientContext>(client: &Client<C>) -> String {
    // SAFETY: the client is borrowed. The result is null or a string that the caller must free, once.
    unsafe {
        let text = c::rd_kafka_clusterid(client.native_ptr(), 0);
        if text.is_null() {
            return String::new();
        }
        let id = CStr::from_ptr(text).to_string_lossy().into_owned();
        c::rd_kafka_mem_free(ptr::null_mut(), text.cast());
        id
    }
}

/// An object of librdkafka's, which is destroyed on drop.
struct Owned<T>(NonNull<T>, unsafe extern "C" fn(*mut T));

impl<T> Owned<T> {
    /// # Safety
    ///
    /// `object` must be null or the caller's alone, and `destroy` must be its destructor.
    unsafe fn new(object: *mut T, destroy: unsafe extern "C" fn(*mut T)) -> KafkaResult<Self> {
        let object = NonNull::new(object).ok_or(KafkaError::AdminOp(Code::OperationTimedOut))?;
        Ok(Self(object, destroy))
    }

    fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: as `new` requires, and this runs once.
        unsafe { (self.1)(self.as_ptr()) }
    }
}
