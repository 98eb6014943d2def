-- A dump of a SQLite store that the release with schema 0007 wrote. Its folder, user and host names were replaced.
BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0007');
CREATE TABLE attempts (
	id INTEGER NOT NULL, 
	job BIGINT NOT NULL, 
	position BIGINT NOT NULL, 
	shape TEXT NOT NULL, 
	pool TEXT NOT NULL, 
	assigned_at DOUBLE NOT NULL, 
	started_at DOUBLE, 
	ended_at DOUBLE, 
	exit_code INTEGER, 
	signal INTEGER, 
	node TEXT, 
	native_id TEXT, 
	stop TEXT, 
	outcome TEXT, 
	detail TEXT, 
	result TEXT, suspended_at DOUBLE, suspended_s DOUBLE DEFAULT '0' NOT NULL, nodes TEXT, cpu_s DOUBLE, peak_mib DOUBLE, 
	PRIMARY KEY (id)
);
INSERT INTO "attempts" VALUES(1,1,0,'f0a45724c04c5172976e3d5f','here',1.79890918377288794522e+09,1.79890918377826714512e+09,1.79890918378067564964e+09,0,NULL,'node1',NULL,NULL,'exited',NULL,'done',NULL,0.0,NULL,0.000963,15.4);
INSERT INTO "attempts" VALUES(2,2,0,'f0a45724c04c5172976e3d5f','here',1.79890918392793798443e+09,1798909183.9303,NULL,NULL,NULL,'node1',NULL,NULL,NULL,NULL,NULL,NULL,0.0,NULL,NULL,NULL);
INSERT INTO "attempts" VALUES(3,4,0,'aba4404ed65f2fbb16854e0b','slurm',1.79890918407093906407e+09,1.79890918599419951436e+09,NULL,NULL,NULL,'small1','1',NULL,NULL,NULL,NULL,NULL,0.0,NULL,NULL,NULL);
INSERT INTO "attempts" VALUES(4,5,0,'f0a45724c04c5172976e3d5f','here',1.79890918641483259199e+09,1.79890918641865038864e+09,1.79890918642801594731e+09,0,NULL,'node1',NULL,NULL,'exited',NULL,'done',NULL,0.0,NULL,0.000718,15.3);
INSERT INTO "attempts" VALUES(5,5,1,'f0a45724c04c5172976e3d5f','here',1.79890918643136405946e+09,1.79890918643530082704e+09,NULL,NULL,NULL,'node1',NULL,NULL,NULL,NULL,NULL,NULL,0.0,NULL,NULL,NULL);
CREATE TABLE blobs (
	digest TEXT NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (digest)
);
INSERT INTO "blobs" VALUES('f0a45724c04c5172976e3d5f','{"owner":"@USER@","pools":["here"]}');
INSERT INTO "blobs" VALUES('c3b5a3d861331d30d3e3a45e','{"HOME": "/home/@USER@", "LANG": "C.UTF-8", "SLURM_CONF": "/etc/slurm/slurm.conf", "PATH": "@ROOT@/bin:/usr/sbin:/usr/bin:/sbin:/bin:/usr/bin:/bin", "ANYQ_HOME": "@ROOT@/home"}');
INSERT INTO "blobs" VALUES('5d3093d45a31a3315da83879','{"HOME": "/home/@USER@", "LANG": "C.UTF-8", "SLURM_CONF": "/etc/slurm/slurm.conf", "PATH": "@ROOT@/bin:/usr/sbin:/usr/bin:/sbin:/bin:/usr/bin:/bin", "ANYQ_HOME": "@ROOT@/home", "GREETING": "hello"}');
INSERT INTO "blobs" VALUES('aba4404ed65f2fbb16854e0b','{"owner":"@USER@","pools":["slurm"]}');
INSERT INTO "blobs" VALUES('bf78e4a953b40eee238ca2e9','{}');
CREATE TABLE jobs (
	id INTEGER NOT NULL, 
	serial BIGINT NOT NULL, 
	state TEXT NOT NULL, 
	record TEXT NOT NULL, owner TEXT DEFAULT '' NOT NULL, group_name TEXT DEFAULT '' NOT NULL, words TEXT DEFAULT '' NOT NULL, line TEXT DEFAULT '' NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "jobs" VALUES(1,0,'done','{"id":1,"name":"done","serial":0,"parts":[[1,"f0a45724c04c5172976e3d5f"]],"submitted_at":1798909183.687865,"owner":"@USER@","started_at":1798909183.7782671,"ended_at":1798909183.7839184,"done":1}','@USER@','','done
@USER@
','[1,"done","@USER@","done",1,null,1798909183,1798909183.7782671,1798909183.7839184]');
INSERT INTO "jobs" VALUES(2,1,'running','{"id":2,"name":"running","serial":1,"parts":[[3,"f0a45724c04c5172976e3d5f"]],"submitted_at":1798909183.9277604,"owner":"@USER@","started_at":1798909183.9303,"throttle":1,"queued":{"f0a45724c04c5172976e3d5f":[1,3]},"active":1,"running":1}','@USER@','','running
@USER@
','[2,"running","@USER@","running",3,{"queued":2,"running":1},1798909183,1798909183.9303,null]');
INSERT INTO "jobs" VALUES(3,4,'held','{"id":3,"name":"held","serial":4,"parts":[[1,"f0a45724c04c5172976e3d5f"]],"submitted_at":1798909184.0200315,"owner":"@USER@","on_hold":true,"held":[0,1]}','@USER@','','held
@USER@
','[3,"held","@USER@","held",1,null,1798909184,null,null]');
INSERT INTO "jobs" VALUES(4,5,'running','{"id":4,"name":"forwarded","serial":5,"parts":[[1,"aba4404ed65f2fbb16854e0b"]],"submitted_at":1798909184.07075,"owner":"@USER@","started_at":1798909185.9941995,"active":1,"running":1}','@USER@','','forwarded
@USER@
','[4,"forwarded","@USER@","running",1,null,1798909184,1798909185.9941995,null]');
INSERT INTO "jobs" VALUES(5,6,'running','{"id":5,"name":"chain.dag","serial":6,"parts":[[3,"f0a45724c04c5172976e3d5f"]],"submitted_at":1798909186.4144626,"owner":"@USER@","started_at":1798909186.4186504,"flow":{"blocked":[2,3],"done":[0,1]},"active":1,"running":1,"done":1}','@USER@','','chain.dag
@USER@
','[5,"chain.dag","@USER@","running",3,{"queued":1,"running":1,"done":1},1798909186,1798909186.4186504,null]');
INSERT INTO "jobs" VALUES(6,9,'queued','{"id":6,"name":"dependent","serial":9,"parts":[[1,"f0a45724c04c5172976e3d5f"]],"submitted_at":1798909186.6688738,"owner":"@USER@","after":[[3,"done"]],"queued":{"f0a45724c04c5172976e3d5f":[0,1]}}','@USER@','','dependent
@USER@
','[6,"dependent","@USER@","queued",1,null,1798909186,null,null]');
CREATE TABLE letters (
	id INTEGER NOT NULL, 
	owner TEXT NOT NULL, 
	job BIGINT NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (id)
);
CREATE TABLE server (
	instance TEXT NOT NULL, 
	epoch BIGINT NOT NULL, 
	counters TEXT NOT NULL, commits BIGINT DEFAULT '0' NOT NULL, 
	PRIMARY KEY (instance)
);
INSERT INTO "server" VALUES('141b43731c',1,'{"job":6,"attempt":5,"serial":10,"pilot":0,"ledgers":{},"drains":[],"loans":[],"hold":0,"holds":[]}',15);
CREATE TABLE specs (
	job INTEGER NOT NULL, 
	"key" TEXT, 
	environment TEXT NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (job)
);
INSERT INTO "specs" VALUES(1,'first','c3b5a3d861331d30d3e3a45e','{"key": "first", "format": "command", "name": "done", "parts": [{"count": 1, "command": {"argv": ["sh", "-c", "true"], "cwd": "@ROOT@/work", "stdout": "{logs}/{task}.out", "stderr": "{logs}/{task}.err"}}], "environment": {}, "pools": ["here"], "umask": 18}');
INSERT INTO "specs" VALUES(2,'ec7f203f2f9a383d204032f4','c3b5a3d861331d30d3e3a45e','{"key": "ec7f203f2f9a383d204032f4", "format": "command", "name": "running", "parts": [{"count": 3, "command": {"argv": ["sh", "-c", "echo \"$ANYQ_TASK_ID\" >> starts; until [ -e go ]; do sleep 0.05; done; echo \"$ANYQ_TASK_ID\" >> ends"], "cwd": "@ROOT@/work", "stdout": "{logs}/{task}.out", "stderr": "{logs}/{task}.err"}}], "environment": {}, "indices": [[1, 3, 1]], "throttle": 1, "pools": ["here"], "umask": 18}');
INSERT INTO "specs" VALUES(3,'f5ae28e33827ddde8ae19d30','5d3093d45a31a3315da83879','{"key": "f5ae28e33827ddde8ae19d30", "format": "command", "name": "held", "parts": [{"count": 1, "command": {"argv": ["sh", "-c", "echo $GREETING > held-ran"], "cwd": "@ROOT@/work", "stdout": "{logs}/{task}.out", "stderr": "{logs}/{task}.err"}}], "environment": {}, "hold": true, "pools": ["here"], "umask": 18}');
INSERT INTO "specs" VALUES(4,'a8a948b7564cb93712d94c27','c3b5a3d861331d30d3e3a45e','{"key": "a8a948b7564cb93712d94c27", "format": "command", "name": "forwarded", "parts": [{"count": 1, "command": {"argv": ["sh", "-c", "echo \"$ANYQ_TASK_ID\" >> starts; until [ -e go ]; do sleep 0.05; done; echo \"$ANYQ_TASK_ID\" >> ends"], "cwd": "@ROOT@/work", "stdout": "{logs}/{task}.out", "stderr": "{logs}/{task}.err"}}], "environment": {}, "pools": ["slurm"], "umask": 18}');
INSERT INTO "specs" VALUES(5,'32ac0c33d1694733e2c9092c','bf78e4a953b40eee238ca2e9','{"key": "32ac0c33d1694733e2c9092c", "format": "dagman", "name": "chain.dag", "parts": [{"count": 1, "command": {"argv": ["/bin/true"], "cwd": "@ROOT@/work", "imitated": {"BATCH_SYSTEM": "HTCondor", "_CONDOR_JOB_IWD": "{workdir}", "CUBACORES": "1", "GOMAXPROCS": "1", "JULIA_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "NUMEXPR_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "OMP_THREAD_LIMIT": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHON_CPU_COUNT": "1", "ROOT_MAX_THREADS": "1", "TF_NUM_THREADS": "1"}}, "request": {}}, {"count": 2, "command": {"argv": ["/bin/sh", "gated.sh"], "cwd": "@ROOT@/work", "sources": {"@ROOT@/work/gated.sub": "0d1d07f808ddfec95d18e7df"}, "imitated": {"BATCH_SYSTEM": "HTCondor", "_CONDOR_JOB_IWD": "{workdir}", "CUBACORES": "1", "GOMAXPROCS": "1", "JULIA_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "NUMEXPR_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "OMP_THREAD_LIMIT": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHON_CPU_COUNT": "1", "ROOT_MAX_THREADS": "1", "TF_NUM_THREADS": "1"}}, "variants": [{"argv": ["/bin/sh", "gated.sh"], "sources": {"@ROOT@/work/gated.sub": "0d1d07f808ddfec95d18e7df"}}, {"argv": ["/bin/true"], "sources": {"@ROOT@/work/quick.sub": "300cdc2daab57643c380cdab"}}], "request": {}}], "graph": {"nodes": [{"name": "A", "first": 0}, {"name": "B", "first": 1}, {"name": "C", "first": 2}], "edges": [[[0], [1]], [[1], [2]]], "file": "@ROOT@/work/chain.dag"}, "environment": {}, "indices": [[0, 2, 1]], "pools": ["here"], "umask": 18}');
INSERT INTO "specs" VALUES(6,'9b925e45a446860d34619619','c3b5a3d861331d30d3e3a45e','{"key": "9b925e45a446860d34619619", "format": "command", "name": "dependent", "parts": [{"count": 1, "command": {"argv": ["sh", "-c", "true"], "cwd": "@ROOT@/work", "stdout": "{logs}/{task}.out", "stderr": "{logs}/{task}.err"}}], "environment": {}, "after": [{"job": 3, "until": "done"}], "pools": ["here"], "umask": 18}');
CREATE TABLE usage (
	hour BIGINT NOT NULL, 
	group_name TEXT NOT NULL, 
	user_name TEXT NOT NULL, 
	pool TEXT NOT NULL, 
	cpu_s DOUBLE NOT NULL, 
	memory_mib_s DOUBLE NOT NULL, 
	gpu_s DOUBLE NOT NULL, 
	moment DOUBLE NOT NULL, 
	PRIMARY KEY (hour, group_name, user_name, pool)
);
INSERT INTO "usage" VALUES(499696,'','@USER@','here',1.17740631103515625e-02,0.0,0.0,4.22204069122226428607e+01);
CREATE INDEX jobs_by_state ON jobs (state, id);
CREATE INDEX jobs_by_serial ON jobs (serial);
CREATE UNIQUE INDEX specs_by_key ON specs ("key");
CREATE INDEX attempts_by_task ON attempts (job, position);
CREATE INDEX jobs_by_owner ON jobs (owner, id);
CREATE INDEX attempts_open ON attempts (job, position) WHERE outcome IS NULL;
CREATE INDEX attempts_by_result ON attempts (job, result, position) WHERE result IS NOT NULL;
CREATE INDEX letters_by_owner ON letters (owner, id);
COMMIT;
