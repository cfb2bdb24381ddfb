//! Taking records off Kafka.

use rdkafka::{Offset, TopicPartitionList, admin::AdminOptions};

use crate::Topic;

impl Topic {
    /// Deletes every record, as retention does in the end.
    pub async fn expire(&self) {
        let mut ends = TopicPartitionList::new();
        ends.add_partition_range(&self.name, 0, self.partitions - 1);
        ends.set_all_offsets(Offset::End).unwrap();
        let deleted = self.admin().delete_records(&ends, &AdminOptions::new()).await.unwrap();
        deleted.elements().iter().for_each(|partition| partition.error().unwrap());
    }

    /// Deletes it, and creates an empty one of its name.
    pub async fn recreate(&self) {
        self.admin().delete_topics(&[&self.name], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
        self.clone().create(&[]).await;
    }
}
