BEGIN TRANSACTION;
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT, state TEXT NOT NULL, ended_at REAL, entry TEXT NOT NULL
);
INSERT INTO "jobs" VALUES(1,'queued',NULL,'{"job":{"id":1,"name":"two-policies","state":"queued","summary":"It will resume from its last checkpoint.","run_dir":"/ROOT/daemon/home/jobs/1/run","submitted_at":1798607296.3183985,"started_at":1798607296.437419,"ended_at":null,"exit_status":null,"starts":1,"launcher":"local","cpus":1,"gpus":0,"devices":[],"port":0,"env":[],"run":null},"signalled_at":1798607391.83223,"losses":0,"version_at_loss":-1}');
CREATE INDEX jobs_by_state ON jobs (state);
CREATE INDEX jobs_by_end ON jobs (ended_at);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('jobs',1);
COMMIT;
PRAGMA user_version = 1;
