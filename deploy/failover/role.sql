-- For the role that services log in as: psql --set role=NAME --file role.sql
--
-- Keepalives find a vanished client only while nothing is on its way to it, and this covers the rest. It also ends
-- a client that stops reading a large result for as long, so it is not set for all: backups need another role.
ALTER ROLE :"role" SET tcp_user_timeout = '3s';
