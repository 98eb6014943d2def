"""A job in each format that uses much of it. Each needs the files of `FILES` in its folder."""

FILES = {"run.sh": '#!/bin/sh\ncat data > result\necho "$@" $WHO\n', "data": "payload\n"}
PBS = """\
#!/bin/bash
#PBS -N fit -q short -j oe -o logs/ -r n # why
#PBS -lwalltime=1:30:00,cput=30:00 -l select=2:ncpus=4:mpiprocs=2:mem=8gb:model=bro+1:ncpus=1 \\
     -l place=scatter:excl
#PBS -J 1-9:2%3 -v "A=1,B='x,y'" -W depend=afterok:1.s:2[].s,group_list=g -a 203001020304.05
#PBS -l storage=a+b,wd -m abe -p -5
cd $PBS_O_WORKDIR; mpirun -np 4 ./a < $PBS_NODEFILE
"""
GRIDENGINE = """\
#!/bin/bash
#$ -N fit -cwd -j y -o out.$JOB_ID.$TASK_ID -S /bin/sh # why
#$ -pe smp* 2-4 -l h_rt=1::1,s_rt=3000,h_vmem=1.5G,gpu=0.5,h=!(a|b*),fast,big=2g,lic=2
#$ -t 1-9:2 -tc 3 -q all.q@n1,*.q -hold_jid 1,prep* -v A=1,B -soft -l slow
module load x
#$ -a 01020304 -p -5
"""
LSF = """\
#!/bin/bash
#BSUB -J "fit[1-9:2,12]%3" -o out.%J.%I -eo err -q "a b" # why
#BSUB -n 8,16 -W 1:30 -c 5/host -M 9GB -gpu "num=2:gmodel=V100:mps=yes"
#BSUB -R "select[mem>4000 && !slow && hname!=n1] rusage[mem=8/task:tmp=1G, lic=1] span[ptile=4]"
#BSUB -R order[ut] -w 'done(1) && ended("prep*")' -env "all, ~A, B=2" -b 1:2:3:4 -wa USR1 -wt 2
echo $LSB_JOBINDEX
"""
GLITE = """\
[ // why
  JobType = "Parametric"; Parameters = 8; ParameterStart = 2; ParameterStep = 2;
  Executable = "run.sh"; Arguments = "-n _PARAM_ \\"a b\\"";
  InputSandbox = {"run.sh", "dat*"}; OutputSandbox = {"out__PARAM_", "result"};
  StdOutput = "out__PARAM_"; Environment = {"WHO=me"}; /* more */
  CpuNumber = 4; SmpGranularity = 2; Least = 1000; RetryCount = 0;
  Requirements = (other.GlueCEPolicyMaxCPUTime > 30) && other.GlueHostMainMemoryRAMSize >= Least;
  Rank = -other.GlueCEStateEstimatedResponseTime;
  DataRequirements = {[ InputData = {"lfn:/a"}; DataCatalogType = "DLI" ]};
]
"""
COLLECTION = """\
Type = "collection"; InputSandbox = {"run.sh", "data"};
Nodes = {
  [ Executable = "run.sh"; StdOutput = "o"; OutputSandbox = "o" ],
  [ Executable = "/bin/cat"; InputSandbox = {root.InputSandbox[1]}; StdInput = "data"; CpuNumber = 2; ]
};
"""
DIRAC = """\
# why
JobName = fit_%n; Executable = run.sh; Arguments = "%s %(Input)s %j";
Parameters = 3; ParameterStart = 1.5; ParameterFactor = 2; Parameters.Input = {a, {b, "c"}, "d"};
InputSandbox = {"run.sh", "data"}; OutputSandbox = {"std.out", "res*"};
CPUTime = "3600"; Site = {"A", "B"}; BannedSites = "C"; Tags = {"4Processors", "fast"};
"""
JSDL = """\
<?xml version="1.0" encoding="UTF-8"?>
<JobDefinition xmlns="http://schemas.ggf.org/jsdl/2005/11/jsdl" xmlns:p="http://schemas.ggf.org/jsdl/2005/11/jsdl-posix">
<JobDescription><JobIdentification><JobName>fit</JobName></JobIdentification>
<Application><p:POSIXApplication><p:Executable>
  go
</p:Executable><p:Argument>a</p:Argument><p:Output>o</p:Output>
<p:Environment name="WHO">me</p:Environment><p:WallTimeLimit>60</p:WallTimeLimit></p:POSIXApplication></Application>
<Resources><TotalCPUCount><Exact>2.0</Exact></TotalCPUCount><IndividualPhysicalMemory><Range>
<LowerBound exclusiveBound="true">1.048576E8</LowerBound><UpperBound>INF</UpperBound></Range></IndividualPhysicalMemory>
<OperatingSystem><OperatingSystemType><OperatingSystemName>Linux</OperatingSystemName></OperatingSystemType>
</OperatingSystem></Resources>
<DataStaging><FileName>go</FileName><Source><URI>file:run.sh</URI></Source></DataStaging>
<DataStaging><FileName>data</FileName><Source><URI>data</URI></Source></DataStaging>
<DataStaging><FileName>o</FileName><CreationFlag>append</CreationFlag><Target><URI>said</URI></Target></DataStaging>
<DataStaging><FileName>result</FileName><Target><URI>kept/result.txt</URI></Target></DataStaging>
</JobDescription></JobDefinition>
"""
ALL = {
    "pbs": PBS,
    "gridengine": GRIDENGINE,
    "lsf": LSF,
    "jsdl": JSDL,
    "glite": GLITE,
    "collection": COLLECTION,
    "dirac": DIRAC,
}
