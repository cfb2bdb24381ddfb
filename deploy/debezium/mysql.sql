-- Copies each row of Debezium's outbox table into evenkeel's, in the writer's own transaction.
-- Run it as the owner of evenkeel's tables. The trigger runs with that user's rights, so the service needs no new one.
-- Change the table's name and the topics' prefix if yours are not Debezium's defaults.
--
-- An id or a key of 16 bytes is written as a UUID. A number's character set is `binary` too, but it has fewer digits.
CREATE TRIGGER to_evenkeel AFTER INSERT ON outbox FOR EACH ROW
INSERT INTO evenkeel_outbox (id, topic, message_key, event_type, headers, payload)
VALUES (
    IF(CHARSET(NEW.id) = 'binary' AND LENGTH(HEX(NEW.id)) = 32,
       LOWER(INSERT(INSERT(INSERT(INSERT(HEX(NEW.id), 21, 0, '-'), 17, 0, '-'), 13, 0, '-'), 9, 0, '-')),
       CONVERT(NEW.id USING utf8mb4)),
    CONCAT('outbox.event.', NEW.aggregatetype),
    IF(CHARSET(NEW.aggregateid) = 'binary' AND LENGTH(HEX(NEW.aggregateid)) = 32,
       LOWER(INSERT(INSERT(INSERT(INSERT(HEX(NEW.aggregateid), 21, 0, '-'), 17, 0, '-'), 13, 0, '-'), 9, 0, '-')),
       CONVERT(NEW.aggregateid USING utf8mb4)),
    NEW.type,
    -- Kafka Connect writes a header of bytes in Base64. MariaDB's UUID type is binary too, but reads as 36 characters.
    JSON_OBJECT('id', IF(CHARSET(NEW.id) = 'binary' AND LENGTH(HEX(NEW.id)) = 32 AND LENGTH(NEW.id) = 16,
                         TO_BASE64(NEW.id),
                         CONVERT(NEW.id USING utf8mb4))),
    IF(CHARSET(NEW.payload) = 'binary',
       CAST(NEW.payload AS BINARY),
       CAST(CONVERT(NEW.payload USING utf8mb4) AS BINARY))
);
