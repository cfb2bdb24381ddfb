-- Copies each row of Debezium's outbox table into evenkeel's, in the writer's own transaction.
-- Run it as the owner of evenkeel's tables. The trigger runs with that user's rights, so the service needs no new one.
-- Change the table's name and the topics' prefix if yours are not Debezium's defaults.
CREATE TRIGGER to_evenkeel AFTER INSERT ON outbox FOR EACH ROW
INSERT INTO evenkeel_outbox (id, topic, message_key, event_type, headers, payload)
VALUES (
    NEW.id,
    CONCAT('outbox.event.', NEW.aggregatetype),
    NEW.aggregateid,
    NEW.type,
    JSON_OBJECT('id', NEW.id),
    CONVERT(NEW.payload USING utf8mb4)
);
