-- A database in format 3. It must open in every later kgen, so never edit this file.
PRAGMA application_id = 1801938286;
PRAGMA user_version = 3;
BEGIN TRANSACTION;
CREATE TABLE misses (
            operator TEXT NOT NULL, dtype TEXT NOT NULL, layout TEXT NOT NULL, sizes TEXT NOT NULL, gpu TEXT NOT NULL,
            summary TEXT NOT NULL, arguments TEXT NOT NULL,
            PRIMARY KEY (operator, dtype, layout, sizes, gpu)
        );
INSERT INTO "misses" VALUES('softmax','fp16','inner','n=128','NVIDIA H100','fp16[8, 100]','{"shape": [8, 100]}');
CREATE TABLE records (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            operator TEXT NOT NULL, dtype TEXT NOT NULL, layout TEXT NOT NULL, sizes TEXT NOT NULL,
            gpu TEXT NOT NULL, capability TEXT NOT NULL, triton TEXT NOT NULL,
            source TEXT NOT NULL, candidates TEXT NOT NULL,
            variant TEXT NOT NULL, config TEXT NOT NULL CHECK (json_type(config) = 'object'),
            microseconds REAL NOT NULL, tuned_on TEXT NOT NULL, tuned_at TEXT NOT NULL, arguments TEXT NOT NULL DEFAULT '', origin TEXT NOT NULL DEFAULT 'contest',
            UNIQUE (operator, dtype, layout, sizes, gpu, capability, triton, source, candidates)
        );
INSERT INTO "records" VALUES(1,'softmax','bf16','inner','n=64','NVIDIA H100','9.0','3.6.0','source','candidates','inner_online','{"TILE": 64}',1.5,'bf16[8, 60]','2026-01-01T00:00:00+00:00','','pinned');
INSERT INTO "records" VALUES(2,'größe','bf16','inner','n=64','NVIDIA H100','9.0','3.6.0','source','candidates','inner_online','{"Z": 1, "A": [0.5, true, null]}',1.5,'bf16[8, 60]','2026-01-01T00:00:00+00:00','{"shape": [8, 60]}','hint');
CREATE TABLE specialisations (
            operator TEXT NOT NULL, dtype TEXT NOT NULL, gpu TEXT NOT NULL, capability TEXT NOT NULL,
            source TEXT NOT NULL, digest TEXT NOT NULL, arguments TEXT NOT NULL,
            PRIMARY KEY (operator, dtype, gpu, capability, source, digest)
        );
INSERT INTO "specialisations" VALUES('scale','fp32','NVIDIA H100','9.0','source','digest','[null,[["n",3]],[]]');
CREATE TABLE trials (
            record_id INTEGER NOT NULL REFERENCES records (id) ON DELETE CASCADE,
            position INTEGER NOT NULL,
            variant TEXT NOT NULL, config TEXT NOT NULL CHECK (json_type(config) = 'object'),
            status TEXT NOT NULL, microseconds REAL, note TEXT NOT NULL,
            PRIMARY KEY (record_id, position)
        );
INSERT INTO "trials" VALUES(1,0,'inner_online','{"TILE": 64}','won',1.5,'');
INSERT INTO "trials" VALUES(1,1,'inner_online','{}','failed',NULL,'why');
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('records',2);
COMMIT;
