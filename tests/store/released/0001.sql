BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0001');
CREATE TABLE audit (
	id INTEGER NOT NULL, 
	time DOUBLE NOT NULL, 
	user TEXT NOT NULL, 
	action TEXT NOT NULL, 
	PRIMARY KEY (id)
);
CREATE TABLE cluster (
	id INTEGER NOT NULL, 
	settings TEXT NOT NULL, 
	env TEXT NOT NULL, 
	last_job_id BIGINT NOT NULL, 
	last_system_id BIGINT NOT NULL, 
	last_position BIGINT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "cluster" VALUES(1,'{"grace_period":7.0}','{}',3,1000007,3);
CREATE TABLE history (
	id INTEGER NOT NULL, 
	job_id BIGINT NOT NULL, 
	time DOUBLE NOT NULL, 
	text TEXT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "history" VALUES(1,1,1800000000.02,'Created by ann');
INSERT INTO "history" VALUES(2,1,1800000000.02,'Submitted');
INSERT INTO "history" VALUES(3,1,1800000000.02,'Started');
INSERT INTO "history" VALUES(4,1,1800000000.02,'Started on n1 with 2 cores');
INSERT INTO "history" VALUES(5,1,1800000000.02,'Started on n2 with 1 cores');
INSERT INTO "history" VALUES(6,1,1800000000.024,'Ended on n1');
INSERT INTO "history" VALUES(7,1,1800000000.024,'Ended on n2');
INSERT INTO "history" VALUES(8,1,1800000000.024,'Job Failed');
INSERT INTO "history" VALUES(9,2,1800000001.07,'Created by ann');
INSERT INTO "history" VALUES(10,2,1800000001.07,'Submitted');
INSERT INTO "history" VALUES(11,2,1800000001.07,'Started');
INSERT INTO "history" VALUES(12,2,1800000001.07,'Started on n2 with 2 cores');
INSERT INTO "history" VALUES(13,2,1800000001.07,'Started on n1 with 1 cores');
INSERT INTO "history" VALUES(14,3,1800000001.17,'Created by ann');
INSERT INTO "history" VALUES(15,3,1800000001.17,'Submitted');
CREATE TABLE holdings (
	job_id INTEGER NOT NULL, 
	node TEXT NOT NULL, 
	cores TEXT NOT NULL, 
	stage TEXT NOT NULL, 
	PRIMARY KEY (job_id, node)
);
INSERT INTO "holdings" VALUES(2,'n2','[0,1]','Ready');
INSERT INTO "holdings" VALUES(2,'n1','[0]','Ready');
CREATE TABLE inputs (
	job_id INTEGER NOT NULL, 
	task_id INTEGER NOT NULL, 
	block INTEGER NOT NULL, 
	texts TEXT NOT NULL, 
	PRIMARY KEY (job_id, task_id, block)
);
INSERT INTO "inputs" VALUES(1,1,0,'["a","b","c"]');
CREATE TABLE jobs (
	id INTEGER NOT NULL, 
	owner TEXT NOT NULL, 
	run_as TEXT NOT NULL, 
	origin_job BIGINT, 
	state TEXT NOT NULL, 
	position BIGINT NOT NULL, 
	create_time DOUBLE NOT NULL, 
	submit_time DOUBLE, 
	start_time DOUBLE, 
	end_time DOUBLE, 
	running_since DOUBLE, 
	error_message TEXT NOT NULL, 
	requeue_count INTEGER NOT NULL, 
	fault_count INTEGER NOT NULL, 
	ending TEXT, 
	awaited_jobs TEXT NOT NULL, 
	used_nodes TEXT NOT NULL, 
	chosen_group TEXT, 
	unprepared_nodes TEXT NOT NULL, 
	name TEXT NOT NULL, 
	project TEXT NOT NULL, 
	spec TEXT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "jobs" VALUES(1,'ann','ann',NULL,'Failed',1,1800000000.02,1800000000.02,1800000000.02,1800000000.024,NULL,'In task 1.1, 1 of 3 sub-tasks failed.',0,0,NULL,'[]','{"n1":2,"n2":1}',NULL,'{}','ended','','{"name":"ended","env":{"A":"b"}}');
INSERT INTO "jobs" VALUES(2,'ann','ann',NULL,'Running',2,1800000001.07,1800000001.07,1800000001.07,NULL,1800000001.07,'',0,0,NULL,'[]','{"n2":2,"n1":1}',NULL,'{}','running','','{"name":"running"}');
INSERT INTO "jobs" VALUES(3,'ann','ann',NULL,'Queued',3,1800000001.17,1800000001.17,NULL,NULL,NULL,'',0,0,NULL,'[2]','{}',NULL,'{}','queued','','{"name":"queued","parent_jobs":[2]}');
CREATE TABLE leases (
	id TEXT NOT NULL, 
	job_id BIGINT NOT NULL, 
	task_id INTEGER NOT NULL, 
	numbers TEXT NOT NULL, 
	node TEXT NOT NULL, 
	cores TEXT NOT NULL, 
	start_time DOUBLE NOT NULL, 
	halt TEXT, 
	PRIMARY KEY (id)
);
INSERT INTO "leases" VALUES('e0-4',2,1,'[1]','n2','{"n2":[0,1],"n1":[0]}',1800000001.07,NULL);
CREATE TABLE nodes (
	name TEXT NOT NULL, 
	hardware TEXT NOT NULL, 
	records TEXT NOT NULL, 
	reachable BOOLEAN NOT NULL, 
	offline BOOLEAN NOT NULL, 
	reason TEXT NOT NULL, 
	groups TEXT NOT NULL, 
	remote BOOLEAN NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO "nodes" VALUES('n1','{"cores":[{"id":0,"socket":0,"cpus":[0]},{"id":1,"socket":0,"cpus":[1]}],"memory_mb":1024}','boot0',1,0,'','[]',0);
INSERT INTO "nodes" VALUES('n2','{"cores":[{"id":0,"socket":0,"cpus":[0]},{"id":1,"socket":0,"cpus":[1]}],"memory_mb":1024}','boot0',1,0,'','[]',0);
CREATE TABLE purged_jobs (
	job_id INTEGER NOT NULL, 
	PRIMARY KEY (job_id)
);
CREATE TABLE requests (
	"key" TEXT NOT NULL, 
	job_id BIGINT NOT NULL, 
	receipt TEXT NOT NULL, 
	PRIMARY KEY ("key")
);
CREATE TABLE steps (
	id TEXT NOT NULL, 
	job_id BIGINT NOT NULL, 
	lease TEXT NOT NULL, 
	node TEXT NOT NULL, 
	command TEXT NOT NULL, 
	result TEXT, 
	PRIMARY KEY (id)
);
INSERT INTO "steps" VALUES('e0-5',2,'e0-4','n1','{"line":"true","limits":{}}','[1,0,0,"",1.121,0.0009999999999998899,0.0,0.0,0,null,null]');
CREATE TABLE subtasks (
	sequence INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	job_id BIGINT NOT NULL, 
	task_id INTEGER NOT NULL, 
	number INTEGER NOT NULL, 
	state TEXT NOT NULL, 
	error_message TEXT NOT NULL, 
	exit_code BIGINT, 
	lease TEXT, 
	nodes TEXT NOT NULL, 
	start_time DOUBLE, 
	seconds DOUBLE NOT NULL, 
	user_seconds DOUBLE NOT NULL, 
	kernel_seconds DOUBLE NOT NULL, 
	peak_memory_kb BIGINT NOT NULL, 
	stdout BLOB NOT NULL, 
	stdout_size BIGINT NOT NULL, 
	stderr BLOB NOT NULL, 
	stderr_size BIGINT NOT NULL, 
	failures INTEGER NOT NULL, 
	faults INTEGER NOT NULL, 
	requeues INTEGER NOT NULL
);
INSERT INTO "subtasks" VALUES(1,1,1,1,'Finished','',0,'e0-1','n1 1',0.021,1.00000000000000088817e-03,0.0,0.0,0,X'',0,X'',0,0,0,0);
INSERT INTO "subtasks" VALUES(2,1,1,2,'Failed','Exit code 1 on n1.',1,'e0-2','n1 1',0.021,1.00000000000000088817e-03,0.0,0.0,0,X'',0,X'',0,0,0,0);
INSERT INTO "subtasks" VALUES(3,1,1,3,'Finished','',0,'e0-3','n2 1',0.021,1.00000000000000088817e-03,0.0,0.0,0,X'',0,X'',0,0,0,0);
CREATE TABLE tasks (
	job_id INTEGER NOT NULL, 
	id INTEGER NOT NULL, 
	system_id BIGINT NOT NULL, 
	state TEXT NOT NULL, 
	fate TEXT NOT NULL, 
	withdrawn BOOLEAN NOT NULL, 
	total INTEGER NOT NULL, 
	running INTEGER NOT NULL, 
	finished INTEGER NOT NULL, 
	failed INTEGER NOT NULL, 
	canceled INTEGER NOT NULL, 
	start_time DOUBLE, 
	end_time DOUBLE, 
	error_message TEXT NOT NULL, 
	requeue_count INTEGER NOT NULL, 
	subtask_requeues TEXT NOT NULL, 
	per_node BOOLEAN NOT NULL, 
	spec TEXT NOT NULL, 
	PRIMARY KEY (job_id, id)
);
INSERT INTO "tasks" VALUES(1,1,1,'Failed','Queued',0,3,0,2,1,0,1800000000.02,1800000000.024,'',0,'{}',0,'{"command":"exit 1 if 2","type":"ParametricSweep","sweep":{"start":1,"end":3,"step":1}}');
INSERT INTO "tasks" VALUES(2,1,5,'Running','Queued',0,1,1,0,0,0,1800000001.07,NULL,'',0,'{}',0,'{"command":"sleep 99","resources":{"min":3,"max":3,"unit":"Core"}}');
INSERT INTO "tasks" VALUES(2,2,6,'Queued','Queued',0,0,0,0,0,0,NULL,NULL,'',0,'{}',1,'{"command":"true","type":"NodeRelease"}');
INSERT INTO "tasks" VALUES(3,1,1000007,'Queued','Queued',0,1,0,0,0,0,NULL,NULL,'',0,'{}',0,'{"command":"true"}');
CREATE TABLE tokens (
	id TEXT NOT NULL, 
	digest TEXT NOT NULL, 
	kind TEXT NOT NULL, 
	user TEXT NOT NULL, 
	create_time DOUBLE NOT NULL, 
	expire_time DOUBLE, 
	PRIMARY KEY (id)
);
CREATE INDEX history_by_job ON history (job_id, id);
CREATE INDEX jobs_by_state ON jobs (state, end_time);
CREATE INDEX leases_by_task ON leases (job_id, task_id);
CREATE INDEX requests_by_job ON requests (job_id);
CREATE UNIQUE INDEX subtasks_by_number ON subtasks (job_id, task_id, number);
CREATE INDEX subtasks_by_sequence ON subtasks (job_id, sequence);
CREATE INDEX tokens_by_user ON tokens (user);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('subtasks',3);
COMMIT;
