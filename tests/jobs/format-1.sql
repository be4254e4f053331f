-- A job store of format 1. Every later release must open it, so never edit this file.
PRAGMA auto_vacuum = FULL;
PRAGMA application_id = 1869442665;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE jobs (
  id TEXT PRIMARY KEY,
  status TEXT NOT NULL,
  attempts INTEGER NOT NULL DEFAULT 0,
  expires_at REAL,
  video TEXT NOT NULL,
  options TEXT NOT NULL
);
INSERT INTO jobs VALUES('video_18d0000000000001aaaaaaaaaaaaaaaa','completed',1,32503680000.0,'{"model": "wan", "created_at": 1798000000, "prompt": "a cat", "seed": 1, "size": "32x16", "seconds": "0.3125", "progress": 100, "completed_at": 1798000009}','{"width": 32, "height": 16, "num_frames": 5}');
INSERT INTO jobs VALUES('video_18d0000000000002bbbbbbbbbbbbbbbb','failed',1,32503680000.0,'{"model": "wan", "created_at": 1798000010, "prompt": "a dog", "seed": 2, "size": "832x480", "seconds": "4", "error": {"code": "server_error", "message": "It broke."}}','{"num_frames": 65}');
INSERT INTO jobs VALUES('video_18d0000000000003cccccccccccccccc','in_progress',1,NULL,'{"model": "wan", "created_at": 1798000020, "prompt": "a red cat", "seed": 3, "size": "32x16", "seconds": "0.3125"}','{"width": 32, "height": 16, "num_frames": 5}');
INSERT INTO jobs VALUES('video_18d0000000000004dddddddddddddddd','queued',0,NULL,'{"model": "wan", "created_at": 1798000030, "prompt": "a red dog", "seed": 4, "size": "", "seconds": ""}','{}');
CREATE TABLE inputs (
  job TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE,
  name TEXT NOT NULL,
  png BLOB NOT NULL,
  PRIMARY KEY (job, name)
);
INSERT INTO inputs VALUES('video_18d0000000000003cccccccccccccccc','input_reference',X'89504e470d0a1a0a0000000d4948445200000002000000020802000000fdd49a730000001649444154789c63fccfc0c0c0c0c0c4c0c0c0c0c000000d1d01036ac29be90000000049454e44ae426082');
CREATE INDEX jobs_by_status ON jobs (status, id);
CREATE INDEX jobs_by_expiry ON jobs (expires_at);
COMMIT;
